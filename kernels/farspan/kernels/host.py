"""The cores and the memory that this process may use, within the limits of its cgroups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# By cgroup version: the limit, the usage, and the keys of the file cache that the usage includes.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: ("memory.max", "memory.current", ("active_file", "inactive_file")),
}
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def usable_cores(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> int:
    """The cores of the affinity mask, or fewer if a CPU quota allows fewer."""
    cores = len(os.sched_getaffinity(0))
    for version, folder in _cgroups("cpu", membership, mount):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or a quota of "max"
            quota, period = map(int, " ".join((folder / file).read_text() for file in _QUOTA_FILES[version]).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def available_bytes() -> int:
    """The machine's available memory, or less if a cgroup's limit leaves less."""
    return min([psutil.virtual_memory().available, *cgroup_headrooms()])


def cgroup_headrooms(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> Iterator[int]:
    """The bytes left under each memory limit that applies."""
    for version, folder in _cgroups("memory", membership, mount):
        limit_file, usage_file, cache_keys = _MEMORY_FILES[version]
        with contextlib.suppress(OSError, ValueError):  # likewise
            room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            stat = folder / "memory.stat"
            counters = dict(row.split() for row in stat.read_text().splitlines()) if stat.exists() else {}
            yield max(0, room + sum(int(counters.get(key, 0)) for key in cache_keys))


def _cgroups(controller: str, membership: Path, mount: Path) -> Iterator[tuple[int, Path]]:
    """The version and the folder of the process's cgroup for `controller`, and of each one above it."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, root, own = *((1, mount / controller) if controllers else (2, mount)), Path(group.lstrip("/"))
            yield from ((version, root / level) for level in (own, *own.parents))
