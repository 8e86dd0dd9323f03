"""Give an engine many random prompts at once, and measure the tokens a second."""

import argparse
from collections.abc import Mapping
from typing import Any

from relight.cli.benchmarks.arguments import add_count, add_local_flags
from relight.cli.flags import settings_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_count(parser, "--num-prompts", 64, "prompts")
    add_count(parser, "--input-len", 128, "tokens in each prompt")
    add_count(parser, "--output-len", 128, "tokens in each reply")
    add_local_flags(parser)


def run(values: Mapping[str, Any]) -> int:
    from relight.bench.local import measure_throughput
    from relight.bench.report import check_writable
    from relight.bench.timed_engine import Batch

    [settings], path = settings_from(values), values["output_json"]
    check_writable(path)
    batch = Batch(values["num_prompts"], values["input_len"], values["output_len"])
    measure_throughput(settings, batch, profile=values["profile"]).publish(path)
    return 0
