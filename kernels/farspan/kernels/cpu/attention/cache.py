"""The CPU's KV page layout: keys and values are stored as GEMM panels, which tiles read in place.

A head's keys have a column for each token and its values a column for each channel, so BF16 and fp8 pair two channels
of a key, and one channel of two tokens' values.
"""

import math

import torch
from torch import Tensor

from farspan.kernels.cpu.attention.routines import PageFormat
from farspan.kernels.cpu.gemm.description import Gemm
from farspan.kernels.cpu.gemm.fp8 import to_code
from farspan.kernels.cpu.runtime.intrinsics import float32s, native, to_bfloat16, uint8s, uint16s
from farspan.kernels.cpu.runtime.memory import allocate
from farspan.kernels.specs import PAGE_SIZE, AttentionSpec, LayerCache, UnsupportedError

HEAD_MULTIPLE = 16
_HUGE_PAGES_FROM_BYTES = 64 << 20  # in a smaller tensor, huge pages would waste a noticeable fraction


def allocate_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return allocate(shape, dtype, huge_pages=math.prod(shape) * dtype.itemsize >= _HUGE_PAGES_FROM_BYTES)


def new_cache(
    spec: AttentionSpec, num_pages: int, heads: PageFormat, num_index_pages: int, index: PageFormat | None
) -> LayerCache:
    def pages(length: int, count: int, gemm: Gemm, columns: int, k: int) -> Tensor:
        per_word = min(2, 4 // gemm.dtype.itemsize)
        shape = (length, count, columns // gemm.width, k // per_word, gemm.width, per_word)
        return allocate_pages(shape, gemm.dtype)

    return LayerCache(
        keys=pages(num_pages, spec.num_kv_heads, heads.keys, PAGE_SIZE, spec.head_dim),
        values=pages(num_pages, spec.num_kv_heads, heads.values, spec.value_dim, PAGE_SIZE),
        index_keys=pages(num_index_pages, 1, index.keys, PAGE_SIZE, index.head_dim) if index else None,
    )


def check_geometry(spec: AttentionSpec) -> None:
    sizes = {"head_dim": spec.head_dim} | ({"index head_dim": spec.indexer.head_dim} if spec.indexer else {})
    for name, size in sizes.items():
        if size <= 0 or size % HEAD_MULTIPLE:
            raise UnsupportedError(f"{name} {size} cannot run on the CPU: it must be a multiple of {HEAD_MULTIPLE}")
        if spec.rotary_dim % 2 or not 0 <= spec.rotary_dim <= size:
            raise UnsupportedError(f"rotary_dim {spec.rotary_dim} must be even and at most {name} {size}")
    if not 0 < spec.num_kv_heads <= spec.num_heads or spec.num_heads % spec.num_kv_heads:
        raise UnsupportedError(f"num_heads {spec.num_heads} must be a multiple of num_kv_heads {spec.num_kv_heads}")
    if not 0 < spec.value_dim <= spec.head_dim or spec.value_dim % HEAD_MULTIPLE:
        raise UnsupportedError(
            f"value_head_dim {spec.value_dim} cannot run on the CPU: it must be a multiple of {HEAD_MULTIPLE}, "
            f"and at most head_dim {spec.head_dim}"
        )
    if spec.values_from_keys and spec.value_dim != spec.head_dim:
        raise UnsupportedError(f"values of {spec.value_dim} channels cannot come from keys of {spec.head_dim}")
    if spec.window is not None and spec.window < 1:
        raise UnsupportedError(f"the sliding window must be at least 1, got {spec.window}")
    if spec.indexer and (spec.window or spec.values_from_keys or spec.value_dim != spec.head_dim):
        raise UnsupportedError("a sparse layer can have no sliding window, value_head_dim or values_from_keys")
    if spec.indexer and spec.indexer.top_k < 1:
        raise UnsupportedError(f"the indexer's top_k must be at least 1, got {spec.indexer.top_k}")


def pages_address(pages: Tensor | None, heads: int, head_dim: int, dtype: torch.dtype) -> int:
    """The address of one tensor of a cache, after checking its geometry and dtype."""
    if (
        pages is None
        or pages.dtype is not dtype
        or pages.stride(0) != heads * head_dim * PAGE_SIZE
        or not pages.is_contiguous()
    ):
        raise ValueError(f"the KV cache was not allocated for {heads} heads of {head_dim} channels in {dtype}")
    return pages.data_ptr()


@native
def write_key(head: int, token: int, source: int, head_dim: int, width: int, value_bytes: int) -> None:
    """Store float32 channels as token `token` of the page's head at address `head`."""
    column = head + token // width * width * head_dim * value_bytes + token % width * min(4, 2 * value_bytes)
    channels = float32s(source)
    if value_bytes == 4:
        for i in range(head_dim):
            float32s(column)[i * width] = channels[i]
    elif value_bytes == 1:
        for i in range(head_dim):
            uint8s(column)[(i >> 1) * 2 * width + (i & 1)] = to_code(channels[i])
    else:
        for i in range(head_dim // 2):
            uint16s(column)[2 * i * width] = to_bfloat16(channels[2 * i])
            uint16s(column)[2 * i * width + 1] = to_bfloat16(channels[2 * i + 1])


@native
def write_value(head: int, token: int, source: int, head_dim: int, width: int, value_bytes: int) -> None:
    for first in range(0, head_dim, width):
        panel, channels = head + first * PAGE_SIZE * value_bytes, float32s(source + 4 * first)
        if value_bytes == 4:
            for i in range(width):
                float32s(panel)[token * width + i] = channels[i]
        elif value_bytes == 1:
            for i in range(width):
                uint8s(panel)[(token >> 1) * 2 * width + (token & 1) + 2 * i] = to_code(channels[i])
        else:
            for i in range(width):
                uint16s(panel)[(token >> 1) * 2 * width + (token & 1) + 2 * i] = to_bfloat16(channels[i])
