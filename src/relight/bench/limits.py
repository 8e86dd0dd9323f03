"""Compares what a run reached with what this machine can do."""

from collections.abc import Mapping
from typing import NamedTuple

from relight.bench.report import Report
from relight.encoding import INT16_ROUNDINGS, INTEGER_ROUNDINGS
from relight.models.work import Demand
from relight.protocol.messages import Ready


class Phase(NamedTuple):
    seconds: float
    demand: Demand


def add_limits(report: Report, phases: Mapping[str, Phase], engine: Ready, threads: int | None) -> None:
    """The engine should be closed by now, since the measurement needs memory and every core."""
    from relight.backends.native.peaks import measure_peaks

    peaks = measure_peaks(threads)
    used = {part.arithmetic for weight in engine.startup_plan.encodings for part in weight}
    kind, arithmetic = "float", peaks.float_ops_per_second
    if used & INTEGER_ROUNDINGS:
        kind, arithmetic = "int8", peaks.int8_ops_per_second
    elif used & INT16_ROUNDINGS:
        kind, arithmetic = "int16", peaks.int16_ops_per_second
    report.add_table(
        [
            ("This machine's peak bandwidth, GB/s", _billions(peaks.bytes_per_second)),
            ("Its float peak, Gop/s", _billions(peaks.float_ops_per_second)),
            ("Its int16 peak, Gop/s", _billions(peaks.int16_ops_per_second)),
            ("Its int8 peak, Gop/s", _billions(peaks.int8_ops_per_second)),
        ]
    )
    rows, reached = [("Reached", "GB/s", "Gop/s", "limit", "share of it")], {}
    for name, (seconds, demand) in phases.items():
        bandwidth, pace = (demand.weights + demand.cache) / seconds, (demand.products + demand.attention) / seconds
        share, limit = max(
            (bandwidth / peaks.bytes_per_second, "memory"),
            (pace / arithmetic, f"{kind} arithmetic"),
        )
        rows.append((name, _billions(bandwidth), _billions(pace), limit, f"{share:.1%}"))
        reached[name] = {"bytes_per_second": bandwidth, "ops_per_second": pace, "limit": limit, "share": share}
    report.add_table(rows)
    report.data |= {"peaks": peaks._asdict(), "reached": reached}


def _billions(rate: float) -> str:
    return f"{rate / 1e9:,.1f}"
