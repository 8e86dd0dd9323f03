"""Asks NVIDIA's driver about its GPUs, which takes neither PyTorch nor any of their memory."""

import ctypes

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def capabilities() -> list[int]:
    """For each GPU that this process may use: 80 for sm_80, and so on."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []

    def attribute(index: int, which: int) -> int:
        device, value = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetAttribute(ctypes.byref(value), which, device)
        return value.value

    return [10 * attribute(index, _MAJOR) + attribute(index, _MINOR) for index in range(count.value)]
