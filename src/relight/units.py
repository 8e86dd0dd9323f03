"""Quantities as people read them."""


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.{0 if unit == 'bytes' or count >= 100 else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
