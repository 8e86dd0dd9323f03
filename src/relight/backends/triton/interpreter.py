"""The CPU in a GPU's place, for checking kernels under Triton's interpreter. It is thousands of times slower."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from relight.backends.interface import Bytes, DeviceMemory


class Interpreter:
    where, name, processors = torch.device("cpu"), "interpreted", 4

    def __init__(self) -> None:
        # Kernels compute with infinities, and in lanes that they then drop. NumPy would warn of each.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")

    def memory(self) -> DeviceMemory:
        return DeviceMemory(free=2 << 30, total=2 << 30)

    def staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def fetch(self, *tensors: Tensor) -> Callable[[], list[Tensor]]:
        return [each.clone() for each in tensors].copy

    def upload(self, copies: Sequence[tuple[Bytes, Tensor]]) -> None:
        for source, target in copies:
            target.numpy()[:] = source

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return launch

    def peak_of(self, work: Callable[[], None]) -> int:
        work()
        return 0

    def wait(self) -> None:
        pass
