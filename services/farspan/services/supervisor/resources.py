"""Divides one machine's cores and GPUs among the workers of `farspan serve`."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from farspan.common.errors import StartupError


@dataclass(frozen=True, slots=True)
class WorkerResources:
    cores: tuple[int, ...] = ()  # none: as the supervisor has them
    gpus: tuple[str, ...] = ()  # likewise; entries of CUDA_VISIBLE_DEVICES
    gpu_fraction: float = 1.0  # below 1 when other workers have the same GPUs


def assign_resources(num_workers: int, device: str, gpus_each: int) -> list[WorkerResources]:
    if num_workers == 1:
        return [WorkerResources()]
    cores = split_cores(usable_cores(), num_workers)
    if device.startswith("cuda:"):
        return [WorkerResources(own, (), 1 / num_workers) for own in cores]
    gpus = split_gpus([] if device == "cpu" else visible_gpus(), num_workers, gpus_each)
    return [
        WorkerResources(own, group, 1 / gpus.count(group) if group else 1.0)
        for own, group in zip(cores, gpus, strict=True)
    ]


def split_cores(cores: Sequence[int], num_workers: int) -> list[tuple[int, ...]]:
    """A run of neighbouring cores for each worker, evenly sized. Workers share a core only if there are too few."""
    starts = [index * len(cores) // num_workers for index in range(num_workers + 1)]
    return [tuple(cores[starts[index] : max(starts[index + 1], starts[index] + 1)]) for index in range(num_workers)]


def split_gpus(gpus: Sequence[str], num_workers: int, gpus_each: int) -> list[tuple[str, ...]]:
    """A group of GPUs for each worker, reused round-robin if there are too few."""
    if not gpus:
        return [()] * num_workers
    if not (num_groups := len(gpus) // gpus_each):
        raise StartupError(f"--tensor-parallel-size {gpus_each} needs that many GPUs, but {len(gpus)} are visible")
    starts = [index % num_groups * gpus_each for index in range(num_workers)]
    return [tuple(gpus[start : start + gpus_each]) for start in starts]


def usable_cores(root: Path = Path("/sys/devices/system/cpu")) -> list[int]:
    """The allowed CPUs, by socket and physical core, so that a run of them shares caches and splits no core."""

    def position(core: int) -> tuple[int, ...]:
        try:
            topology = root / f"cpu{core}" / "topology"
            return *(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), core
        except (OSError, ValueError):
            return 0, 0, core

    return sorted(os.sched_getaffinity(0), key=position)


def visible_gpus() -> list[str]:
    """The visible GPUs' ids, found without torch, which only workers load."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.replace(" ", "").split(",") if name not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
