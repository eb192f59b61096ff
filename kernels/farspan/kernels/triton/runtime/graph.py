"""CUDA graphs."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


class CudaGraphPool:
    """Captures functions as CUDA graphs. The graphs share their memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, forward: Callable[[], Result]) -> Callable[[], Result]:
        forward()  # compiles whatever this size needs, which cannot happen during capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            result = forward()

        def replay() -> Result:
            graph.replay()
            return result

        return replay
