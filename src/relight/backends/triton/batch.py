"""A step's descriptor on the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from relight.backends.step import BASE_MODEL, Ints, Step
from relight.backends.triton.device import Device, send


class Batch(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    block_tables: Tensor
    adapters: Tensor | None  # None if no token has one
    logit_rows: Tensor | None  # None for all
    # Attention's runs of at most so many tokens: those of the decoding sequences, and those of the others.
    runs: Callable[[int], tuple[Tensor | None, Tensor | None]]

    @classmethod
    def of(cls, step: Step, device: Device) -> "Batch":
        columns = (step.token_ids, step.positions, step.slots, step.block_tables, step.adapters, step.logit_rows)
        token_ids, positions, slots, block_tables, adapters, logit_rows = send(device, *columns)

        def runs(length: int) -> tuple[Tensor | None, Tensor | None]:
            singles, prompts = send(device, *_runs(step, length))
            return singles if len(singles) else None, prompts if len(prompts) else None

        return cls(
            token_ids,
            positions,
            slots,
            block_tables,
            adapters if has_adapters(step) else None,
            None if len(logit_rows) == len(token_ids) else logit_rows,
            runs,
        )


def has_adapters(step: Step) -> bool:
    return bool((step.adapters != BASE_MODEL).any())


def _runs(step: Step, length: int) -> tuple[Ints, Ints]:
    counts = np.diff(step.token_starts)
    each = -(-counts // length)
    owners = np.repeat(np.arange(len(counts)), each)
    done = (np.arange(len(owners)) - (np.cumsum(each) - each)[owners]) * length
    columns = (step.token_starts[owners] + done, np.minimum(counts[owners] - done, length), step.table_starts[owners])
    table, single = np.stack(columns, axis=1).astype(np.int32), counts[owners] == 1
    # A prompt's last run has the longest context. Started last, it would keep the rest of the GPU waiting.
    return table[single], np.ascontiguousarray(table[~single][::-1])
