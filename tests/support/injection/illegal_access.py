"""A kernel that writes far outside its tensor, which ruins the CUDA context of the engine that launches it."""

import torch
import triton
import triton.language as tl


@triton.jit
def _stray(memory, distance):
    tl.store(memory + distance, 1.0)


def launch():
    """It returns at once. The error surfaces in whichever later call first notices."""
    _stray[1,](torch.empty(1, device="cuda"), 1 << 44)
