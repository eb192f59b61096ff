"""The checks of the cache write, dense and sparse attention, block selection, and the vision towers' attention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from farspan.kernels.candidates import merge_candidates
from farspan.kernels.interface import Ops
from farspan.kernels.self_check.comparison import BATCH_PARTS, BATCH_ROWS, EXACT, Bench, Finding, check
from farspan.kernels.shapes import AttentionShape, VisionAttentionShape
from farspan.kernels.specs import (
    FP8,
    NO_PAGE,
    PAGE_SIZE,
    AttentionBatch,
    AttentionSpec,
    HeadNorms,
    TokenPlacement,
    cdiv,
)

_LENGTH = 17 * PAGE_SIZE + 23  # past the first span of dense attention, with the queries on both sides of a page's edge
_SELECTION_LENGTH = 258 * PAGE_SIZE + 23  # long enough for the prefilter
_MAX_WINDOW = 64 * PAGE_SIZE  # the check's sequence is longer than any window up to this
_GPU_QUERIES = 150  # more than any tile has, even with one head
_PATCHES = 203


class _Sequence:
    """Tokens written unrotated to a cache that is otherwise full of NaN. The last `num_queries` are the queries.

    With a `stride`, they stand for the last rank's blocks of a sequence that is so many times as long. The queries
    before the last page's edge then lie in another rank's block.
    """

    def __init__(
        self, ops: Any, spec: AttentionSpec, projected: Tensor, num_queries: int, norms: HeadNorms | None
    ) -> None:
        self._ops, self._spec, self._first_query = ops, spec, len(projected) - num_queries
        positions = torch.arange(len(projected), device=ops.device)
        self._table = positions[: cdiv(len(projected), PAGE_SIZE)].flip(0).int()
        self._cache = ops.new_cache(spec, len(self._table))
        for pages in (self._cache.keys, self._cache.values, self._cache.index_keys):
            if pages is not None:
                pages.fill_(torch.nan)
        cos_sin = torch.zeros(len(projected), spec.rotary_dim, device=ops.device)
        cos_sin[:, : spec.rotary_dim // 2] = 1
        slots = self._table[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        placement, self._index_table = TokenPlacement(slots, cos_sin, index_slots=positions), self._table.flip(0)
        queries, index_queries = ops.rope_and_cache(projected, spec, norms, placement, self._cache)
        self._queries = queries[-num_queries:]
        self._index_queries = queries if index_queries is None else index_queries[-num_queries:]

    def attention(self, sinks: Tensor | None, rows: slice) -> Tensor:
        return self._run(partial(self._ops.attention, sinks=sinks), rows, self._queries[rows])

    def select_blocks(self, rows: slice) -> Tensor:
        return self._run(self._ops.select_blocks, rows, self._index_queries[rows], table=self._index_table)

    def best_candidates(self, stride: int, rows: slice) -> Tensor:
        batch = self._batch(rows, self._index_table, stride)
        keys = self._ops.block_candidates(self._index_queries[rows], self._spec, batch, self._cache)
        return merge_candidates(keys[None])

    def partial_attention(self, stride: int, blocks: Tensor | None, columns: slice, rows: slice) -> Tensor:
        own = torch.unflatten(self._queries[rows], 1, (self._spec.num_kv_heads, -1))
        queries = torch.cat([own.roll(rank, dims=-1) for rank in range(stride)], dim=2).flatten(1, 2)
        spec, batch = replace(self._spec, num_heads=queries.shape[1]), self._batch(rows, self._table, stride)
        chosen = None if blocks is None else blocks[rows].clone()
        partials: Tensor = self._ops.partial_attention(queries, spec, batch, self._cache, chosen)
        return partials[..., columns].nan_to_num(nan=torch.nan, neginf=-1.0)

    def sparse_attention(self, blocks: Tensor, rows: slice) -> Tensor:
        return self._run(self._ops.sparse_attention, rows, self._queries[rows], blocks[rows].clone())

    def sparse_attention_in_waves(self, blocks: Tensor, rows: slice) -> Tensor:
        waves = [wave.clone(memory_format=torch.contiguous_format) for wave in blocks[rows].chunk(2, dim=2)]
        return self._run(self._ops.sparse_attention_in_waves, rows, self._queries[rows], waves)

    def _run(self, op: Callable[..., Tensor], rows: slice, *inputs: object, table: Tensor | None = None) -> Tensor:
        return op(*inputs, self._spec, self._batch(rows, self._table if table is None else table), self._cache)

    def _batch(self, rows: slice, table: Tensor, stride: int = 1) -> AttentionBatch:
        count, length, ints = rows.stop - rows.start, self._first_query + rows.stop, self._table.new_tensor
        length, table = length + (stride - 1) * len(table) * PAGE_SIZE, table.clone()
        table[: max(0, length - count + 1 - (self._spec.window or length)) // PAGE_SIZE] = NO_PAGE
        return AttentionBatch(ints([0, count]), ints([length]), table[None], count, length, stride, stride - 1)


def check_attention(bench: Bench, shape: AttentionShape) -> Iterator[Finding]:
    spec, tolerance, count = shape.spec, bench.chained_products, _GPU_QUERIES if bench.is_gpu else BATCH_ROWS
    sizes = f"{spec.num_heads} heads, {spec.num_kv_heads} KV heads of {spec.head_dim}"
    sizes += f", window {spec.window}" if spec.window else ""
    yield _check_rope(bench, shape, sizes)
    spec = replace(spec, scale=spec.head_dim**-0.5)  # so that the weights are neither even nor all on one key
    batches = [slice(*part) for part in ((0, count), *BATCH_PARTS)]
    length = max(_LENGTH, (cdiv(min(spec.window or 0, _MAX_WINDOW), PAGE_SIZE) + 2) * PAGE_SIZE + _LENGTH % PAGE_SIZE)
    ours, theirs = _sequences(bench, spec, length, count, shape.value_norm)
    blocks = theirs.select_blocks(batches[0])[:, : spec.num_kv_heads].contiguous() if spec.indexer else None
    keys_seen = min(length, spec.window or length)  # a sink weighs about as much as all of them
    sinks = bench.randn(spec.num_heads) + math.log(keys_seen) if shape.sinks else None
    if (stride := shape.stride) > 1:
        sizes += f", 1 block in {stride}"
        if blocks is not None:  # the even ones become another rank's
            blocks = ((blocks + 1) * stride - 2 + blocks % 2).clamp(min=-1)
        for name, columns in ("partial_attention", slice(-1)), ("partial_attention's sums", slice(-1, None)):
            want = theirs.partial_attention(stride, blocks, columns, batches[0])
            yield check(name, sizes, partial(ours.partial_attention, stride, blocks, columns), want, tolerance, batches)
        partials = bench.randn(stride, count, spec.num_heads, spec.value_dim + 1)
        partials[..., -1] += math.log(keys_seen / stride)
        yield _check_merge(bench, partials, sinks, sizes, batches)
    elif blocks is None:
        want = theirs.attention(sinks, batches[0])
        yield check("attention", sizes, partial(ours.attention, sinks), want, tolerance, batches)
    else:
        want = theirs.sparse_attention(blocks, batches[0])
        for op in (ours.sparse_attention, ours.sparse_attention_in_waves):
            yield check(op.__name__, sizes, partial(op, blocks), want, tolerance, batches)
    if spec.indexer:
        yield _check_selection(bench, spec, shape.index_stride, batches)


def _check_selection(bench: Bench, spec: AttentionSpec, stride: int, batches: list[slice]) -> Finding:
    assert spec.indexer is not None
    narrow = replace(spec, num_heads=spec.num_kv_heads, head_dim=16, rotary_dim=16)
    ours, theirs = _sequences(bench, narrow, _SELECTION_LENGTH, batches[0].stop)
    sizes = f"top {spec.indexer.top_k}, {spec.index_heads} heads of {spec.indexer.head_dim}"
    if stride == 1:
        return check("select_blocks", sizes, ours.select_blocks, theirs.select_blocks(batches[0]), EXACT, batches)
    sizes, want = f"{sizes}, 1 block in {stride}", theirs.best_candidates(stride, batches[0])
    return check("block_candidates", sizes, partial(ours.best_candidates, stride), want, EXACT, batches)


def _check_merge(bench: Bench, partials: Tensor, sinks: Tensor | None, sizes: str, batches: list[slice]) -> Finding:
    for empty in (partials[0, ::3], partials[:, 1]):
        empty[..., :-1], empty[..., -1] = 0, -torch.inf

    def merge(ops: Ops, rows: slice) -> Tensor:
        return ops.merge_attention(partials[:, rows].contiguous(), sinks)

    want = merge(bench.reference, batches[0])
    return check("merge_attention", sizes, partial(merge, bench.ops), want, bench.no_product, batches)


def _sequences(
    bench: Bench, spec: AttentionSpec, length: int, num_queries: int, normed: bool = False
) -> list[_Sequence]:
    """One random sequence on both back ends. Index channels are small integers, so block scores and ties are exact."""
    projected = bench.activations(length, sum(spec.projection_widths))
    projected[:, sum(spec.projection_widths[:3]) :].mul_(2).round_()
    norms = None
    if normed:  # a head's channels are equal in size, so normed ones are the weights, which any cache holds exactly
        projected = (projected.sign() + (projected == 0)) * bench.activations(length, 1).abs().add_(1)
        query, key, value = (
            bench.randn(size).to(FP8).float() for size in (spec.head_dim, spec.head_dim, spec.value_dim)
        )
        norms = HeadNorms(1e-6, query, key, value=value)
    return [_Sequence(ops, spec, projected, num_queries, norms) for ops in (bench.ops, bench.reference)]


def _check_rope(bench: Bench, shape: AttentionShape, sizes: str) -> Finding:
    spec, norms = shape.spec, None
    if shape.head_norms:
        index_norms = bench.randn(2, spec.indexer.head_dim) if spec.indexer else ()
        norms = HeadNorms(1e-6, *bench.randn(2, spec.head_dim), *index_norms)
        norms = replace(norms, value=bench.randn(spec.value_dim) if shape.value_norm else None)
    projected = bench.activations(BATCH_ROWS, sum(spec.projection_widths))
    cos_sin, batches = bench.randn(BATCH_ROWS, spec.rotary_dim), bench.batches(projected.shape[1])

    def rotate(ops: Ops, rows: Tensor) -> Tensor:
        placement = TokenPlacement(rows, cos_sin[rows])
        queries = ops.rope_and_cache(projected[rows], spec, norms, placement, ops.new_cache(spec, 1))
        return torch.cat([it.flatten(1) for it in queries if it is not None], dim=1)

    want = rotate(bench.reference, batches[0])
    return check("rope_and_cache", sizes, partial(rotate, bench.ops), want, bench.no_product, batches)


def check_vision_attention(bench: Bench, shape: VisionAttentionShape) -> Iterator[Finding]:
    """Check bidirectional attention. Its rows depend on each other, so it only has to repeat itself."""
    projected = bench.activations(_PATCHES, 3 * shape.num_heads * shape.head_dim)
    angles = bench.randn(_PATCHES, shape.rotary_dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1) if shape.rotary_dim else None

    def attend(ops: Ops, _: slice) -> Tensor:
        return ops.vision.attention(projected.clone(), shape.num_heads, cos_sin)

    sizes, batches = f"{shape.num_heads} heads of {shape.head_dim}", [slice(None)] * 2
    want = attend(bench.reference, batches[0])
    yield check("vision attention", sizes, partial(attend, bench.ops), want, bench.chained_products, batches)
