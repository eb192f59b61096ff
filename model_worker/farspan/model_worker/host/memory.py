"""How much memory this process can still get, and giving back what it no longer uses."""

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup v2, then v1: the folder under the mount, the limit, the usage, and the file cache counted in the usage.
_CGROUP_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))


def available_bytes() -> int:
    """What the machine has available, or less if a container's limit is nearer."""
    return min([psutil.virtual_memory().available, *cgroup_headrooms()])


def cgroup_headrooms(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The room under each limit that applies: those of the process's group and of the groups above it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        subfolder, limit_file, usage_file, cache_keys = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        for folder in (mount / subfolder / level for level in (own, *own.parents)):
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdecimal() and usage.isdecimal():
                counters = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                yield max(0, int(limit) - int(usage) + sum(int(counters.get(key, 0)) for key in cache_keys))


def release_free_heap() -> None:
    """glibc keeps freed memory resident unless it is asked not to."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim is not None:
        trim(0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
