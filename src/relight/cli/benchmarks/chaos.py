"""Start a server, kill and stop its engine under load, and count the streams that are lost or changed.
Exits with 1 if any is."""

import argparse
import signal
from collections.abc import Mapping
from typing import Any

from relight.cli.benchmarks.arguments import add_count
from relight.cli.flags import add_flags, settings_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    add_count(parser, "--faults", 100, "faults to cause")
    add_count(parser, "--stop-every", 10, "which faults are a SIGSTOP rather than a fatal signal; 0 for none", least=0)
    add_count(parser, "--streams", 8, "streams that run at once")
    add_count(parser, "--input-len", 32, "tokens in each prompt")
    add_count(parser, "--output-len", 128, "tokens in each reply", least=2)
    add_flags(parser)


def run(values: Mapping[str, Any]) -> int:
    from relight.bench.chaos import ChaosPlan, run_chaos

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its server is ended too
    plan = ChaosPlan(**{name: values[name] for name in ChaosPlan.__dataclass_fields__})
    outcome = run_chaos(settings_from(values)[0], plan)
    print(outcome.summary())
    return 1 if outcome.lost or outcome.changed else 0
