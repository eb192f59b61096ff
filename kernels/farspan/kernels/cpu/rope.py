"""Per-head RMSNorm, RoPE and the KV cache write on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.cpu.attention.cache import pages_address, write_key, write_value
from farspan.kernels.cpu.norm import normalize
from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, int64s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.specs import PAGE_SIZE, AttentionSpec, HeadNorms, LayerCache, TokenPlacement

_TOKENS_PER_TASK = 16  # whose keys share cache lines
_BAD_SLOT, _BAD_INDEX_SLOT = 1, 2


class _Rope(NamedTuple):
    projected: int
    columns: int
    tokens: int
    slots: int
    index_slots: int
    cos_sin: int
    heads: int
    kv_heads: int
    index_heads: int
    head_dim: int
    value_dim: int
    value_column: int  # where the values begin in a row of `projected`
    rotary_dim: int
    index_dim: int  # or 0
    eps: float
    query_norm: int  # each of the five may be 0
    key_norm: int
    value_norm: int
    index_query_norm: int
    index_key_norm: int
    keys: int
    values: int
    index_keys: int
    pages: int
    index_pages: int
    key_width: int
    value_width: int
    index_width: int
    value_bytes: int
    queries: int
    index_queries: int


def rope_and_cache(
    pool: ThreadPool,
    projected: Tensor,
    spec: AttentionSpec,
    norms: HeadNorms | None,
    placement: TokenPlacement,
    cache: LayerCache,
) -> tuple[Tensor, Tensor | None]:
    tokens, columns, kv_heads = projected.shape[0], sum(spec.projection_widths), spec.num_kv_heads
    head_dim, index_dim = spec.head_dim, spec.indexer.head_dim if spec.indexer else 0
    dtype, key_shape = cache.keys.dtype, cache.keys.shape
    queries = new_result(tokens, spec.num_heads, head_dim)
    index_queries = new_result(tokens, spec.index_heads, index_dim) if index_dim else None
    arguments = _Rope(
        projected=address(projected, (tokens, columns)),
        columns=columns,
        tokens=tokens,
        slots=address(placement.slots, (tokens,), torch.int64),
        index_slots=address(placement.slots_of_index_keys, (tokens,), torch.int64),
        cos_sin=address(placement.cos_sin, (tokens, spec.rotary_dim)),
        heads=spec.num_heads,
        kv_heads=kv_heads,
        index_heads=spec.index_heads,
        head_dim=head_dim,
        value_dim=spec.value_dim,
        value_column=(spec.num_heads + (0 if spec.values_from_keys else kv_heads)) * head_dim,
        rotary_dim=spec.rotary_dim,
        index_dim=index_dim,
        eps=norms.eps if norms else 0.0,
        query_norm=optional_address(norms.query, (head_dim,)) if norms else 0,
        key_norm=optional_address(norms.key, (head_dim,)) if norms else 0,
        value_norm=optional_address(norms.value, (spec.value_dim,)) if norms else 0,
        index_query_norm=optional_address(norms.index_query, (index_dim,)) if norms and index_dim else 0,
        index_key_norm=optional_address(norms.index_key, (index_dim,)) if norms and index_dim else 0,
        keys=pages_address(cache.keys, kv_heads, head_dim, dtype),
        values=pages_address(cache.values, kv_heads, spec.value_dim, dtype),
        index_keys=pages_address(cache.index_keys, 1, index_dim, dtype) if index_dim else 0,
        pages=key_shape[0],
        index_pages=0 if cache.index_keys is None else cache.index_keys.shape[0],
        key_width=key_shape[4],
        value_width=cache.values.shape[4],
        index_width=0 if cache.index_keys is None else cache.index_keys.shape[4],
        value_bytes=dtype.itemsize,
        queries=queries.data_ptr(),
        index_queries=optional_address(index_queries),
    )
    if error := _rope(pool, arguments):
        name, pages = ("a KV cache", arguments.pages) if error == _BAD_SLOT else ("index keys", arguments.index_pages)
        raise IndexError(f"a slot is out of range for {name} of {pages} pages")
    return queries, index_queries


@Kernel
def _rope(context: int, a: _Rope) -> int:
    for token in range(a.tokens):
        if int64s(a.slots)[token] >= a.pages * PAGE_SIZE:
            return _BAD_SLOT
        if a.index_dim and int64s(a.index_slots)[token] >= a.index_pages * PAGE_SIZE:
            return _BAD_INDEX_SLOT
    stride = 4 * max(a.head_dim, a.index_dim)
    scratch = reserve(context, thread_count(context) * stride)
    if not out_of_workspace(context):
        parallel(context, _rope_tokens, cdiv(a.tokens, _TOKENS_PER_TASK), (a, scratch, stride))
    return 0


@native
def _rope_tokens(task: int, thread: int, a: _Rope, scratch: int, stride: int) -> None:
    key, size, index_size = scratch + thread * stride, 4 * a.head_dim, 4 * a.index_dim
    for token in range(task * _TOKENS_PER_TASK, min(a.tokens, (task + 1) * _TOKENS_PER_TASK)):
        q = a.projected + token * a.columns * 4
        k = q + a.heads * size
        v = q + a.value_column * 4
        index_q = v + a.kv_heads * a.value_dim * 4
        for head in range(a.heads):
            _rotate(a, token, a.queries + (token * a.heads + head) * size, q + head * size, a.head_dim, a.query_norm)
        for head in range(a.index_heads if a.index_dim else 0):
            target = a.index_queries + (token * a.index_heads + head) * index_size
            _rotate(a, token, target, index_q + head * index_size, a.index_dim, a.index_query_norm)
        slot = int64s(a.index_slots)[token]
        if a.index_dim and slot >= 0:
            place = slot // PAGE_SIZE * PAGE_SIZE * a.index_dim * a.value_bytes
            _rotate(a, token, key, index_q + a.index_heads * index_size, a.index_dim, a.index_key_norm)
            write_key(a.index_keys + place, slot % PAGE_SIZE, key, a.index_dim, a.index_width, a.value_bytes)

        slot = int64s(a.slots)[token]
        if slot < 0:
            continue
        page, offset = slot // PAGE_SIZE, slot % PAGE_SIZE
        for head in range(a.kv_heads):
            place = (page * a.kv_heads + head) * PAGE_SIZE * a.value_bytes
            _rotate(a, token, key, k + head * size, a.head_dim, a.key_norm)
            write_key(a.keys + place * a.head_dim, offset, key, a.head_dim, a.key_width, a.value_bytes)
            value = v + head * a.value_dim * 4
            if a.value_norm:
                normalize(key, value, a.value_norm, a.value_dim, a.eps)
                value = key
            write_value(a.values + place * a.value_dim, offset, value, a.value_dim, a.value_width, a.value_bytes)


@native
def _rotate(a: _Rope, token: int, target: int, source: int, head_dim: int, norm: int) -> None:
    if norm:
        normalize(target, source, norm, head_dim, a.eps)
    else:
        for i in range(head_dim):
            float32s(target)[i] = float32s(source)[i]
    half = a.rotary_dim // 2
    cos, sin = float32s(a.cos_sin + token * 8 * half), float32s(a.cos_sin + token * 8 * half + 4 * half)
    low, high = float32s(target), float32s(target + 4 * half)
    for i in range(half):
        low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]
