"""Per-head RMSNorm, RoPE and the KV cache write in one launch on a GPU."""

import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE, AttentionSpec, HeadNorms, LayerCache, TokenPlacement, cdiv
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.fp8 import stored_as
from farspan.kernels.triton.runtime.work import padded

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def _norm_and_rotate(
    source: tl.tensor,
    target: tl.tensor,
    wanted: tl.tensor,
    norm: tl.tensor | None,
    eps: tl.tensor,
    cos_sin: tl.tensor,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Norm one head of several tokens, and rotate its first 2 * HALF channels. Pointers are [tokens, 1]."""
    channel = tl.arange(0, CHANNELS)[None, :]
    inside = wanted & (channel < DIM)
    x = tl.load(source + channel, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= scale * tl.load(norm + channel, channel < DIM, 0.0)
    if HALF > 0:
        low, rotates = channel < HALF, channel < 2 * HALF
        partner = tl.where(low, channel + HALF, channel - HALF)
        other = tl.load(source + partner, wanted & rotates, 0.0).to(tl.float32)
        angle = cos_sin + tl.where(low, channel, channel - HALF)
        cos, sin = tl.load(angle, wanted & rotates, 1.0), tl.load(angle + HALF, wanted & rotates, 0.0)
        if norm is not None:
            other *= scale * tl.load(norm + partner, rotates, 0.0)
        x = x * cos + tl.where(low, -other, other) * sin
    tl.store(target + channel, stored_as(x, target.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["slots", "index_slots"])
def _rope_and_cache_kernel(
    projected: tl.tensor,
    slots: tl.tensor,
    index_slots: tl.tensor,
    cos_sin: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    index_queries: tl.tensor,
    index_keys: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    index_query_norm: tl.tensor,
    index_key_norm: tl.tensor,
    value_norm: tl.tensor,
    eps: tl.tensor,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FIRST_VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    DENSE_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    head = tl.program_id(1)
    real = token < num_tokens
    row, angles = projected + token * WIDTH, cos_sin + token * (2 * HALF)
    slot = tl.load(slots + token, real, -1)
    kv_slot = (slot // _PAGE * KV_HEADS + (head - HEADS) % KV_HEADS) * _PAGE + slot % _PAGE
    if head < HEADS:
        target = queries + (token * HEADS + head) * DIM
        _norm_and_rotate(row + head * DIM, target, real, query_norm, eps, angles, DIM, CHANNELS, HALF)
    elif head < HEADS + KV_HEADS:
        _norm_and_rotate(row + head * DIM, keys + kv_slot * DIM, slot >= 0, key_norm, eps, angles, DIM, CHANNELS, HALF)
    elif head < DENSE_HEADS:
        value = row + FIRST_VALUE + (head - HEADS - KV_HEADS) * VALUE_DIM
        cached = values + kv_slot * VALUE_DIM
        _norm_and_rotate(value, cached, slot >= 0, value_norm, eps, angles, VALUE_DIM, CHANNELS, 0)
    elif INDEX_DIM > 0:
        index_head = head - DENSE_HEADS
        source = row + DENSE_HEADS * DIM + index_head * INDEX_DIM
        if index_head < INDEX_HEADS:
            index_query = index_queries + (token * INDEX_HEADS + index_head) * INDEX_DIM
            _norm_and_rotate(source, index_query, real, index_query_norm, eps, angles, INDEX_DIM, CHANNELS, HALF)
        else:
            index_slot = tl.load(index_slots + token, real, -1)
            index_key = index_keys + index_slot * INDEX_DIM
            _norm_and_rotate(source, index_key, index_slot >= 0, index_key_norm, eps, angles, INDEX_DIM, CHANNELS, HALF)


def rope_and_cache(
    projected: Tensor, spec: AttentionSpec, norms: HeadNorms | None, placement: TokenPlacement, cache: LayerCache
) -> tuple[Tensor, Tensor | None]:
    num_tokens = len(projected)
    index_dim = spec.indexer.head_dim if spec.indexer else 0
    queries = projected.new_empty(num_tokens, spec.num_heads, spec.head_dim)
    index_queries = projected.new_empty(num_tokens, spec.index_heads, index_dim) if index_dim else None
    gains = (norms.query, norms.key, norms.index_query, norms.index_key, norms.value) if norms else (None,) * 5
    heads = spec.num_heads + 2 * spec.num_kv_heads + (spec.index_heads + 1 if index_dim else 0)
    widths, channels = spec.projection_widths, padded(max(spec.head_dim, index_dim))
    rows = tiles.rows_per_program(projected, min(16, 2048 // channels))
    _rope_and_cache_kernel[cdiv(num_tokens, rows), heads](
        projected, placement.slots, placement.slots_of_index_keys, placement.cos_sin,
        queries, cache.keys, cache.values, index_queries, cache.index_keys,
        *gains, float(norms.eps if norms else 0), num_tokens,
        HEADS=spec.num_heads, KV_HEADS=spec.num_kv_heads, DIM=spec.head_dim, INDEX_HEADS=spec.index_heads,
        INDEX_DIM=index_dim,
        VALUE_DIM=spec.value_dim, FIRST_VALUE=sum(widths[: 1 if spec.values_from_keys else 2]), WIDTH=sum(widths),
        HALF=spec.rotary_dim // 2, ROWS=rows, CHANNELS=channels, enable_fp_fusion=False,
    )  # fmt: skip
    return queries, index_queries
