"""Timing on a GPU, and the two ceilings that kernels are measured against."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.gpu.sizes import sized

Call = Callable[[], object]


@dataclass(frozen=True)
class Result:
    what: str
    detail: str
    ratio: float
    unit: str  # "x" or "%"
    target: float | None = None


def random(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=scale)


def elapsed_s(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def replayed_s(calls: Sequence[Call], budget_s: float = 0.1) -> float:
    """Median seconds a call, replayed as one CUDA graph. Calls should differ in their data, or they measure L2."""
    calls = sized(calls, calls[:1])
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    repeats = sized(min(50, max(3, int(budget_s / elapsed_s(graph.replay)))), 1)
    return statistics.median(elapsed_s(graph.replay) for _ in range(repeats)) / len(calls)


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float  # a device-to-device copy, counting bytes read and written
    flops: float  # torch's 8,192-cubed BF16 product on random data

    @classmethod
    def measure(cls) -> "Ceilings":
        source, target = random(2, sized(2**30, 2**10))
        side = sized(8192, 64)
        a, b = random(2, side, side)
        copy_s = min(elapsed_s(partial(target.copy_, source)) for _ in range(10))
        return cls(2 * source.nbytes / copy_s, 2 * side**3 / replayed_s([lambda: a @ b.T] * 4))
