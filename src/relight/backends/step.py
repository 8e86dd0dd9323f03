"""The step descriptor: one batch, as the flat arrays that kernels read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
BASE_MODEL = -1  # in place of an adapter's index


def sample_reference(index: int) -> int:
    """A token id that stands for number `index` of the latest samples, which may not have been read yet."""
    return -1 - index


@dataclass(slots=True)
class Step:
    """A sequence's tokens are adjacent, and their positions consecutive."""

    token_ids: Ints  # or sample references
    positions: Ints
    slots: Ints  # block * block_size + offset, where each token's key and value go
    adapters: Ints
    token_starts: Ints  # each sequence's first token, and then the token count
    table_starts: Ints  # likewise, into block_tables
    block_tables: Ints
    logit_rows: Ints  # the tokens whose logits are wanted, rising

    def resolved_token_ids(self, previous_samples: list[int]) -> Ints:
        if min(ids := self.token_ids.tolist()) >= 0:  # quicker than NumPy's, whose code has left the cache
            return self.token_ids
        # A failed sample is negative too. Its sequence ends at the next commit, and any token will do until then.
        return np.array([token if token >= 0 else max(previous_samples[-1 - token], 0) for token in ids], np.int32)
