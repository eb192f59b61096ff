"""The checks of the cache write, dense and sparse attention, block selection, and the vision towers' attention."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.interface import Ops
from farspan.kernels.self_check.comparison import BATCH_ROWS, EXACT, FLOAT32_SUMS, Bench, Finding, check
from farspan.kernels.shapes import AttentionShape, VisionAttentionShape
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, HeadNorms, TokenPlacement

_LENGTH = 17 * PAGE_SIZE + 23  # past the first span of dense attention, with the queries on both sides of a page's edge
_SELECTION_LENGTH = 258 * PAGE_SIZE + 23  # long enough for the prefilter
_PATCHES = 203


class _Sequence:
    """Tokens written unrotated to a cache that is otherwise full of NaN. The last `BATCH_ROWS` are the queries."""

    def __init__(self, ops: Ops, spec: AttentionSpec, projected: Tensor) -> None:
        self._ops, self._spec, self._length = ops, spec, len(projected)
        self._table = torch.arange(self._length // PAGE_SIZE, -1, -1, dtype=torch.int32)
        self._cache = ops.new_cache(spec, len(self._table))
        for pages in (self._cache.keys, self._cache.values, self._cache.index_keys):
            if pages is not None:
                pages.fill_(torch.nan)
        positions, cos_sin = torch.arange(self._length), torch.zeros(self._length, spec.rotary_dim)
        cos_sin[:, : spec.rotary_dim // 2] = 1
        placement = TokenPlacement(self._table[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE, cos_sin)
        queries, index_queries = ops.rope_and_cache(projected, spec, None, placement, self._cache)
        self._queries = queries[-BATCH_ROWS:]
        self._index_queries = queries if index_queries is None else index_queries[-BATCH_ROWS:]

    def attention(self, rows: slice) -> Tensor:
        return self._ops.attention(self._queries[rows], self._spec, self._batch(rows), self._cache)

    def select_blocks(self, rows: slice) -> Tensor:
        return self._ops.select_blocks(self._index_queries[rows], self._spec, self._batch(rows), self._cache)

    def sparse_attention(self, blocks: Tensor, rows: slice) -> Tensor:
        return self._ops.sparse_attention(self._queries[rows], blocks[rows], self._spec, self._batch(rows), self._cache)

    def sparse_attention_in_waves(self, blocks: Tensor, rows: slice) -> Tensor:
        assert isinstance(self._ops, CpuOps)
        waves, batch = [wave.contiguous() for wave in blocks[rows].chunk(2, dim=2)], self._batch(rows)
        return self._ops.sparse_attention_in_waves(self._queries[rows], waves, self._spec, batch, self._cache)

    def _batch(self, rows: slice) -> AttentionBatch:
        count, length = rows.stop - rows.start, self._length - BATCH_ROWS + rows.stop
        numbers = torch.tensor([0, count, length], dtype=torch.int32)
        return AttentionBatch(numbers[:2], numbers[2:], self._table[None], count, length)


def check_attention(bench: Bench, shape: AttentionShape) -> Iterator[Finding]:
    spec, every_row, tolerance = shape.spec, slice(0, BATCH_ROWS), bench.chained_products
    sizes = f"{spec.num_heads} heads, {spec.num_kv_heads} KV heads of {spec.head_dim}"
    yield _check_rope(bench, shape, sizes)
    spec = replace(spec, scale=spec.head_dim**-0.5)  # so that the weights are neither even nor all on one key
    ours, theirs = _sequences(bench, spec, _LENGTH)
    if spec.indexer is None:
        yield check("attention", sizes, ours.attention, theirs.attention(every_row), tolerance)
        return
    blocks = theirs.select_blocks(every_row)
    want = theirs.sparse_attention(blocks, every_row)
    for op in (ours.sparse_attention, ours.sparse_attention_in_waves):
        yield check(op.__name__, sizes, partial(op, blocks), want, tolerance)
    ours, theirs = _sequences(
        bench, replace(spec, num_heads=spec.num_kv_heads, head_dim=16, rotary_dim=0), _SELECTION_LENGTH
    )
    sizes = f"top {spec.indexer.top_k}, {spec.num_kv_heads} heads of {spec.indexer.head_dim}"
    yield check("select_blocks", sizes, ours.select_blocks, theirs.select_blocks(every_row), EXACT)


def _sequences(bench: Bench, spec: AttentionSpec, length: int) -> tuple[_Sequence, _Sequence]:
    """One random sequence on both back ends. Index channels are small integers, so block scores and ties are exact."""
    projected = bench.randn(length, sum(spec.projection_widths))
    projected[:, sum(spec.projection_widths[:3]) :].mul_(2).round_()
    return _Sequence(bench.ops, spec, projected), _Sequence(bench.reference, spec, projected)


def _check_rope(bench: Bench, shape: AttentionShape, sizes: str) -> Finding:
    spec, norms = shape.spec, None
    if shape.head_norms:
        index_norms = bench.randn(2, spec.indexer.head_dim) if spec.indexer else ()
        norms = HeadNorms(1e-6, *bench.randn(2, spec.head_dim), *index_norms)
    projected, cos_sin = bench.randn(BATCH_ROWS, sum(spec.projection_widths)), bench.randn(BATCH_ROWS, spec.rotary_dim)

    def rotate(ops: Ops, rows: slice) -> Tensor:
        placement = TokenPlacement(torch.arange(BATCH_ROWS)[rows], cos_sin[rows])
        queries = ops.rope_and_cache(projected[rows], spec, norms, placement, ops.new_cache(spec, 1))
        return torch.cat([it.flatten(1) for it in queries if it is not None], dim=1)

    return check(
        "rope_and_cache", sizes, partial(rotate, bench.ops), rotate(bench.reference, slice(None)), FLOAT32_SUMS
    )


def check_vision_attention(bench: Bench, shape: VisionAttentionShape) -> Iterator[Finding]:
    """Check bidirectional attention. Its rows depend on each other, so batch invariance does not apply."""
    projected = bench.randn(_PATCHES, 3 * shape.num_heads * shape.head_dim)
    angles = bench.randn(_PATCHES, shape.rotary_dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1) if shape.rotary_dim else None

    def attend(ops: Ops, _: slice) -> Tensor:
        return ops.vision.attention(projected.clone(), shape.num_heads, cos_sin)

    sizes, want = f"{shape.num_heads} heads of {shape.head_dim}", attend(bench.reference, slice(None))
    yield check("vision attention", sizes, partial(attend, bench.ops), want, bench.chained_products, [(0, _PATCHES)])
