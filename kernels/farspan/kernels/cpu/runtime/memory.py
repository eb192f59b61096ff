"""Memory for weights, caches and results, and the checked addresses that kernels are given."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from farspan.kernels.cpu.runtime.graph import capturing

_HUGE_PAGE_BYTES = 2 << 20
_MALLOC_REUSES_BELOW = 32 << 20  # glibc maps larger blocks afresh each time, to be faulted in 4 KiB at a time
_MAX_REUSED_BYTES = 256 << 20

_free_buffers: deque[Tensor] = deque(maxlen=4)  # the memory of large results that are no longer in use


def allocate(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = True) -> Tensor:
    """A zeroed tensor that takes up memory only once it is written.

    Huge pages save a streaming kernel a page walk every 4 KiB, which is slow in a virtual machine.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE_BYTES // 32:
        return torch.zeros(shape, dtype=dtype)
    try:
        region = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE_BYTES
    if huge_pages:
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
    return whole[start : start + size].view(dtype).view(shape)


def address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    """The address of `tensor`, after checking its shape, dtype, device and contiguity."""
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(
            f"expected a contiguous {dtype} CPU tensor of shape {tuple(shape)}, got {tensor.dtype} on {tensor.device} "
            f"of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )
    return tensor.data_ptr()


def optional_address(tensor: Tensor | None, shape: tuple[int, ...] | None = None) -> int:
    """The tensor's address, or 0 for None. With a `shape`, it is checked as by `address`."""
    if tensor is None:
        return 0
    return tensor.data_ptr() if shape is None else address(tensor, shape)


def new_result(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An op's output, uninitialized."""
    size = math.prod(shape) * dtype.itemsize
    result = _pooled(size).view(dtype).view(shape) if size >= _MALLOC_REUSES_BELOW else torch.empty(shape, dtype=dtype)
    if (graph := capturing.graph) is not None:
        graph.tensors.append(result)
    return result


def clone(tensor: Tensor) -> Tensor:
    result = new_result(*tensor.shape, dtype=tensor.dtype)

    def copy() -> int:
        ctypes.memmove(result.data_ptr(), address(tensor, result.shape, result.dtype), result.nbytes)
        return 0

    if (graph := capturing.graph) is not None:
        graph.calls.append(copy)
    copy()
    return result


def _pooled(size: int) -> Tensor:
    """A buffer that is kept for reuse when its last view is gone. Zeroing fresh pages takes 5% of a prefill."""
    if size > _MAX_REUSED_BYTES:
        return allocate((size,), torch.uint8)
    try:
        memory = _free_buffers.pop()
    except IndexError:
        memory = None
    if memory is None or len(memory) < size:
        memory = allocate((size,), torch.uint8)
    view = memory.numpy()[:size]
    weakref.finalize(view, _free_buffers.append, memory)
    return torch.from_numpy(view)


def permanent_words(words: Sequence[int]) -> int:
    """The address of these 64-bit words in cache lines of their own. They are never freed, not even at exit."""
    calloc = ctypes.CDLL(None).calloc
    calloc.restype = ctypes.c_void_p
    start: int = (calloc(len(words) + 32, 8) + 127) & -128
    (ctypes.c_int64 * len(words)).from_address(start)[:] = list(words)
    return start
