"""Reads tensors on several threads, ahead of the layers that pack them."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch
from torch import Tensor

from farspan.kernels.platforms import Platform

Result = TypeVar("Result")

_THREADS = 8  # they mostly wait for the disk, which is fastest with several reads under way
_WINDOW_BYTES = 256 << 20
_STAGING_BYTES = 16 << 20

_own = threading.local()


class ReadAhead(Generic[Result]):
    """Runs the reads of `sizes`, in their order, until a window of bytes is waiting to be taken.

    `prepare` runs on the calling thread. It returns the slow part of a read, which runs on another.
    """

    def __init__(self, sizes: Mapping[str, int], prepare: Callable[[str], Callable[[], Result]]) -> None:
        self._sizes, self._prepare = sizes, prepare
        self._unread = dict.fromkeys(sizes)
        self._order = iter(sizes)
        self._reads: dict[str, Future[Result]] = {}
        self._waiting_bytes = 0
        self._threads = ThreadPoolExecutor(_THREADS, "weights")

    def take(self, name: str) -> Result:
        """Once for each name. One that is out of order is read now."""
        self._start(name)
        self._waiting_bytes -= self._sizes[name]
        while self._waiting_bytes < _WINDOW_BYTES and (following := next(self._order, None)) is not None:
            self._start(following)
        return self._reads.pop(name).result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start(self, name: str) -> None:
        if name in self._unread:
            del self._unread[name]
            self._reads[name] = self._threads.submit(self._prepare(name))
            self._waiting_bytes += self._sizes[name]


def to_device(tensor: Tensor, platform: Platform, inspect: Callable[[memoryview], None]) -> Tensor:
    """Upload a contiguous host tensor through this thread's pinned buffer, showing `inspect` its bytes in order.

    A device that shares the host's memory gets the tensor itself, whose pages `inspect` has then brought in.
    """
    source = tensor.view(-1).view(torch.uint8)
    if not platform.has_own_memory:
        inspect(source.numpy().data)
        return tensor
    platform.activate()
    if not hasattr(_own, "staging"):
        _own.staging = platform.staging_buffer((_STAGING_BYTES,))
    uploaded = torch.empty_like(source, device=platform.device)
    for piece, target in zip(source.split(_STAGING_BYTES), uploaded.split(_STAGING_BYTES), strict=True):
        staged = _own.staging[: len(piece)].copy_(piece)
        inspect(staged.numpy().data)
        target.copy_(staged)
    return uploaded.view(tensor.dtype).view(tensor.shape)
