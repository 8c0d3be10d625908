"""Parses and formats sizes, shares and times for people."""

import re
import time

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?)(b?)|b|bytes)?", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """Parses a size. GiB, Gi and G are powers of two, and GB is a power of ten. Raises `ValueError`."""
    if not (match := _SIZE.fullmatch(text.strip())) or len(match[1]) > 30:
        raise ValueError(f"{text!r} is not a size, such as 2GiB or 1500MiB")
    number, prefix, binary, spelt_out = match.groups()
    base = 1000 if spelt_out and not binary else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def format_bytes(size: int | None) -> str:
    if size is None:
        return "unknown"
    for unit, name, decimals in ((GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 1)):
        if abs(size) >= unit:
            return f"{size / unit:.{decimals}f} {name}"
    return f"{size} B"


def format_share(share: float) -> str:
    """Formats a fraction as a percentage. One that rounds to zero is written without a sign."""
    return f"{round(share, 3) or 0:.1%}"


def format_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172800 else f"{seconds / 86400:,.0f} days"
