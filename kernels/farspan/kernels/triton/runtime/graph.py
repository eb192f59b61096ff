"""CUDA graphs."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")


class CudaGraphPool:
    """Captures functions as CUDA graphs. The graphs share their memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, forward: Callable[[], Result]) -> Callable[[], Result]:
        forward()  # compiles whatever this size needs, which cannot happen during capture
        _finish_collectives()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):  # other threads may use CUDA
            result = forward()

        def replay() -> Result:
            graph.replay()
            return result

        return replay


def _finish_collectives() -> None:
    """Wait until the process group's watchdog thread has no collective left to poll.

    On ROCm 7 it aborts the process if it polls one while that one's stream is being captured (ROCm/rccl#2022).
    """
    if dist.is_initialized() and dist.get_backend() == "nccl":
        assert dist.group.WORLD is not None
        dist.group.WORLD._wait_for_pending_works()
