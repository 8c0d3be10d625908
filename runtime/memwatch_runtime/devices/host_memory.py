"""How much more host memory this process can take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# For each cgroup version: where its tree is, and its names for limit, usage and reclaimable cache.
_V2 = ("", "memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def available_host_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """The least of the machine's available memory and the room in each enclosing cgroup."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_room(membership, root)]))


def _cgroup_room(membership: Path, root: Path) -> Iterator[int]:
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        tree, limit, usage, cache = _V1 if controllers else _V2
        # In a container the tree may be mounted at our own group, so that only its root exists.
        for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
            folder = root / tree / group
            if (folder / limit).exists() and (text := (folder / limit).read_text().strip()) != "max":
                stat = folder / "memory.stat"
                stats = dict(row.split() for row in stat.read_text().splitlines()) if stat.exists() else {}
                reclaimable = sum(int(stats.get(name, 0)) for name in cache)
                yield int(text) - int((folder / usage).read_text()) + reclaimable
