"""The KV pool's memory. It describes itself, so that a new engine can take over the prefix cache of a dead one.

Each block is a header and then the back end's data:

    checksum (8 bytes) | unused (24) | prefix hash (32) | data

The checksum covers the hash and the data. It is written last and cleared first, and zero means no entry.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import xxhash

from relight.backends.interface import Bytes, CacheLayout
from relight.encoding import Dtype
from relight.system.segments import Segment

HEADER_BYTES = 64
_CHECKSUM, _HASH, _CHECKED = slice(0, 8), slice(32, 64), slice(32, None)
# A key in one of these types has this code if it, or its value, is not finite.
_NOT_FINITE: dict[Dtype, np.integer] = {"float8": np.uint8(0x7F), "int16": np.uint16(0x8000)}
# Any other value is finite unless all of these bits are set.
_EXPONENT_BITS: dict[Dtype, np.integer] = {
    "float32": np.uint32(0x7F800000),
    "float16": np.uint16(0x7C00),
    "bfloat16": np.uint16(0x7F80),
}


def is_finite(values: Bytes, dtype: Dtype) -> bool:
    if (code := _NOT_FINITE.get(dtype)) is not None:
        return not (values.view(code.dtype) == code).any()
    exponent = _EXPONENT_BITS[dtype]
    return bool((values.view(exponent.dtype) & exponent).max(initial=0) != exponent)


class BlockStore(Protocol):
    """What the block pool needs of the memory behind it."""

    confirms_late: bool  # `publish` can't tell for sure, so a block must be verified before its first use

    def inherited(self) -> list[bytes | None]:
        """For each block that an earlier engine backed, the prefix hash that it claims to hold."""

    def unsound(self, blocks: Sequence[int]) -> set[int]:
        """Those of these published blocks that don't hold what they claim to."""

    def prepare(self, block: int) -> None:
        """The block is about to be written."""

    def publish(self, block: int, prefix_hash: bytes) -> bool:
        """The block is full and final. Returns whether it is fit to share."""

    def withdraw(self, block: int) -> None:
        """Unpublishes the block, so that no later engine inherits it."""


class SharedBlockStore:
    confirms_late = False

    def __init__(self, segment: Segment, blocks: int, cache: CacheLayout, heartbeat: Callable[[], None]) -> None:
        """Checking or allocating many blocks can take long. `heartbeat` is called meanwhile, for the watchdog."""
        self._segment, self._contents, self._heartbeat = segment, cache.contents(), heartbeat
        self._stride = HEADER_BYTES + cache.block_bytes
        self._backed = min(blocks, segment.size // self._stride)
        self._blocks = segment.map(blocks * self._stride, writable=True).reshape(blocks, self._stride)
        self.data = self._blocks[:, HEADER_BYTES:]

    def inherited(self) -> list[bytes | None]:
        headers = self._blocks[: self._backed, :HEADER_BYTES].copy()
        return [header[_HASH].tobytes() if any(header[_CHECKSUM].data) else None for header in headers]

    def unsound(self, blocks: Sequence[int]) -> set[int]:
        found = set()
        for block in blocks:
            if self._blocks[block, _CHECKSUM].tobytes() != self._checksum(block):
                found.add(block)
            self._heartbeat()
        return found

    def prepare(self, block: int) -> None:
        if block >= self._backed:
            self._segment.grow_in_huge_pages((block + 1) * self._stride, self._blocks)
            self._backed = self._segment.size // self._stride
            self._heartbeat()
        self._blocks[block, _CHECKSUM] = 0

    def publish(self, block: int, prefix_hash: bytes) -> bool:
        # A checksum only detects later damage. So look for NaNs now, before they spread to every request that shares
        # the block.
        size, dtype = self._contents[prefix_hash[-1]]  # the rest may hold leftovers from another group
        if not is_finite(self.data[block, :size], dtype):
            return False
        self._blocks[block, _HASH] = np.frombuffer(prefix_hash, np.uint8)
        self._blocks[block, _CHECKSUM] = np.frombuffer(self._checksum(block), np.uint8)
        return True

    def withdraw(self, block: int) -> None:
        self._blocks[block, _CHECKSUM] = 0

    def _checksum(self, block: int) -> bytes:
        return xxhash.xxh3_64_digest(self._blocks[block, _CHECKED].data)


class DeviceBlockStore:
    """For a pool on an accelerator, which the back end allocates whole and which dies with the engine."""

    confirms_late = False

    def inherited(self) -> list[bytes | None]:
        return []

    def unsound(self, blocks: Sequence[int]) -> set[int]:
        return set()

    def prepare(self, block: int) -> None:
        pass

    def publish(self, block: int, prefix_hash: bytes) -> bool:
        return True

    def withdraw(self, block: int) -> None:
        pass
