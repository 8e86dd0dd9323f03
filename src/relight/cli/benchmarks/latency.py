"""Measure how long an engine takes over one batch of random prompts, in prefill and in decode."""

import argparse
from collections.abc import Mapping
from typing import Any

from relight.cli.benchmarks.arguments import add_count, add_local_flags
from relight.cli.flags import settings_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_count(parser, "--batch-size", 8, "prompts in the batch")
    add_count(parser, "--input-len", 32, "tokens in each prompt")
    add_count(parser, "--output-len", 128, "tokens in each reply")
    add_count(parser, "--num-iters", 5, "batches to measure")
    add_count(parser, "--num-iters-warmup", 1, "batches to run before those", least=0)
    add_local_flags(parser)


def run(values: Mapping[str, Any]) -> int:
    from relight.bench.local import measure_latency
    from relight.bench.report import check_writable
    from relight.bench.timed_engine import Batch

    [settings], path = settings_from(values), values["output_json"]
    check_writable(path)
    batch = Batch(values["batch_size"], values["input_len"], values["output_len"])
    report = measure_latency(
        settings, batch, iterations=values["num_iters"], warmups=values["num_iters_warmup"], profile=values["profile"]
    )
    report.publish(path)
    return 0
