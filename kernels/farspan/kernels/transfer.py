"""Copies between the host and a device that do not block the host.

Pinned buffers come from torch's caching allocator, which does not hand one out again while a copy of it is under way.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(array)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def fence(device: torch.device) -> Callable[[], None]:
    """A function that waits, on any thread, for what this thread has queued on the device so far."""
    if device.type != "cuda":
        return lambda: None
    wait: Callable[[], None] = torch.cuda.current_stream(device).record_event().synchronize
    return wait


class Download:
    """An asynchronous copy of tensors to the host."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._wait_for_copies = fence(device)

    def wait(self) -> list[Tensor]:
        """Block until the work queued before this download has run, but not for any queued after it."""
        self._wait_for_copies()
        return self._tensors
