"""A kernel that writes far outside its tensor, which ruins the CUDA context of the engine that launches it."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["distance"])
def _stray(memory, distance: tl.int64):
    tl.store(memory + distance, 1.0)


def launch(distance=1 << 44):
    """It returns at once. The error surfaces in whichever later call first notices."""
    _stray[1,](torch.empty(1, device="cuda"), distance)
