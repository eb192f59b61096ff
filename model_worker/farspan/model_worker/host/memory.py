"""The memory that is left for a rank, and giving back what the process no longer uses."""

import ctypes

from farspan.kernels.platforms import Platform
from farspan.model_worker.config.worker import GIB, WorkerConfig


def available_bytes(config: WorkerConfig, platform: Platform, local_ranks: int = 1) -> int:
    """Room for more weights and cache. On a GPU, a cache of a given size is not held to the utilization."""
    utilization = None if config.kv_cache_memory_bytes else config.gpu_memory_utilization
    return platform.available_bytes(local_ranks, utilization) - host_tier_overlap(config, platform)


def host_tier_overlap(config: WorkerConfig, platform: Platform) -> int:
    """The bytes that a rank's host tier takes from its device. They are untouched at start-up, and so look free."""
    return 0 if platform.has_own_memory else config.host_tier_bytes


def release_free_heap() -> None:
    """Return freed memory to the system, which glibc does only when asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", GIB), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{max(0, count)} bytes"
