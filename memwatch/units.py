"""Sizes and durations as people read them."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def format_bytes(size: int | None) -> str:
    if size is None:
        return "unknown"
    for unit, name, decimals in ((GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 1)):
        if abs(size) >= unit:
            return f"{size / unit:.{decimals}f} {name}"
    return f"{size} B"


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"
