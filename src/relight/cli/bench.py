"""Measure relight on this machine."""

import argparse
import signal
from collections.abc import Mapping
from typing import Any

from relight.cli.flags import add_flags, at_least, settings_from
from relight.config.settings import EngineSettings

_CHAOS = (
    "Start a server, kill and stop its engine under load, and count the streams that are lost or changed. "
    "Exits with 1 if any is."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    chaos = benchmarks.add_parser("chaos", help=_CHAOS, description=_CHAOS, allow_abbrev=False)
    chaos.usage = "%(prog)s MODEL [flags]"
    for name, default, least, text in [
        ("--faults", 100, 1, "faults to cause"),
        ("--stop-every", 10, 0, "which faults are a SIGSTOP rather than a fatal signal; 0 for none"),
        ("--streams", 8, 1, "streams that run at once"),
        ("--input-len", 32, 1, "tokens in each prompt"),
        ("--output-len", 128, 2, "tokens in each reply"),
    ]:
        chaos.add_argument(
            name, type=at_least(least), default=default, metavar="N", help=f"{text} (default: {default})"
        )
    add_flags(chaos, EngineSettings)


def run(values: Mapping[str, Any]) -> int:
    from relight.bench.chaos import ChaosPlan, run_chaos

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its server is ended too
    plan = ChaosPlan(**{name: values[name] for name in ChaosPlan.__dataclass_fields__})
    outcome = run_chaos(settings_from(values, EngineSettings), plan)
    print(outcome.summary())
    return 1 if outcome.lost or outcome.changed else 0
