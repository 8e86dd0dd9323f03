"""Measure a server, or relight on this machine."""

import argparse
from collections.abc import Mapping
from typing import Any

from relight.cli.benchmarks import chaos, latency, serve, throughput

_BENCHMARKS = {"serve": serve, "throughput": throughput, "latency": latency, "chaos": chaos}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)
    for name, module in _BENCHMARKS.items():
        module.add_arguments(benchmarks.add_parser(name, help=module.__doc__, description=module.__doc__))


def run(values: Mapping[str, Any]) -> int:
    status: int = _BENCHMARKS[values["benchmark"]].run(values)
    return status
