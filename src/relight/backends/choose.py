"""Picks the back end for --kernels and --device, and imports only that one."""

from importlib.util import find_spec

from relight.backends.interface import Backend
from relight.errors import StartupError


def choose_backend(kernels: str, device: str, threads: int) -> Backend:
    device = "cpu" if device == "auto" else device
    if kernels == "native" or (kernels == "auto" and device == "cpu"):
        if device != "cpu":
            raise StartupError(f"The native kernels run only on the CPU. For --device {device}, use --kernels torch.")
        if find_spec("relight.backends.native._kernels") is None:
            raise StartupError("The native kernels are not compiled. Run `pip install .`, or use --kernels torch.")
        from relight.backends.native.backend import NativeBackend

        return NativeBackend(threads)
    if find_spec("torch") is None:
        raise StartupError('The torch back end needs PyTorch. In the checkout, run `pip install ".[gpu]"`.')
    from relight.backends.torch.backend import TorchBackend

    return TorchBackend(device, threads)
