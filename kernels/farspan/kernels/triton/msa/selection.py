"""MSA's block selection on a GPU: a scan that keeps one score for each block, then a two-level top-k.

The scan also keeps the best score of each segment of 16 blocks. The best k blocks lie in the best k segments, so the
top-k reads a small fraction of the scores. Under context parallelism, segments and scores cover only the entries of
this rank's tables.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.candidates import LAST_BLOCK
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache, cdiv
from farspan.kernels.triton.attention.softmax import load_heads
from farspan.kernels.triton.attention.strides import block_at, own_length
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.fp8 import widened
from farspan.kernels.triton.runtime.work import load_lengths, locate, padded, sequence_capacity, slices

WORKSPACE_BYTES = 2**30 + 2**27  # the scores of 8,192 M3 queries at a million tokens

_SEGMENT_BLOCKS = 16
_PAGE = tl.constexpr(PAGE_SIZE)
_SEGMENT = tl.constexpr(_SEGMENT_BLOCKS)
_FORCED = tl.constexpr(2**31 - 1)
_ABSENT = tl.constexpr(-(2**31))
_LAST_BLOCK = tl.constexpr(LAST_BLOCK)


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    """An int32 that orders as the score does, strictly between _ABSENT and _FORCED. NaN ranks as -inf."""
    bits = tl.where(score > -float("inf"), score, -float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride", "offset", "max_segments"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables"],
)
def _scan_kernel(
    index_queries: tl.tensor,
    index_keys: tl.tensor,
    block_ranks: tl.tensor,
    segment_ranks: tl.tensor,
    segment_counts: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    offset: tl.tensor,
    max_segments: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LOCAL: tl.constexpr,
    INITIAL: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    SEQS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Score every block. Programs divide all (sequence, segment, query tile), so one long sequence fills the chip."""
    query_lens, lengths = load_lengths(query_starts, seq_lens, num_seqs, SEQS)
    # A sequence with no block here still gets its first segment, which writes the counts.
    lengths = tl.maximum(own_length(lengths, offset, STRIDE), 1)
    work = tl.cdiv(query_lens * HEADS, ROWS) * tl.cdiv(lengths, _SEGMENT * _PAGE)
    ends = tl.cumsum(work, 0)
    column, lane = tl.arange(0, _PAGE), tl.arange(0, _SEGMENT)[None, :]
    for item in range(tl.program_id(0), tl.sum(work, 0), tl.num_programs(0)):
        seq, index = locate(work, ends, item)
        first_token = tl.load(query_starts + seq)
        query_len = tl.load(query_starts + seq + 1) - first_token
        context = tl.load(seq_lens + seq) - query_len
        num_tiles = tl.cdiv(query_len * HEADS, ROWS)
        segment, tile = index // num_tiles, index % num_tiles
        pair = tile * ROWS + tl.arange(0, ROWS)
        real = pair < query_len * HEADS
        row = first_token.to(tl.int64) * HEADS + pair
        position = context + pair // HEADS
        q = load_heads(index_queries + row * DIM, real, DIM, CHANNELS)

        length = own_length(context + tl.minimum(query_len, tl.cdiv((tile + 1) * ROWS, HEADS)), offset, STRIDE)
        first_entry = segment * _SEGMENT
        pages = tables + seq * table_stride + first_entry
        best = tl.zeros((ROWS, _SEGMENT), tl.float32)
        for step in range(tl.minimum(_SEGMENT, tl.cdiv(length, _PAGE) - first_entry)):
            page = index_keys + tl.load(pages + step).to(tl.int64) * (_PAGE * DIM)
            k = widened(load_heads(page + column * DIM, None, DIM, CHANNELS), q.dtype)
            scores = tl.dot(q, k.T, input_precision="ieee")
            if LOCAL == 0:  # otherwise the only block that a query sees in part is forced, whatever its score
                seen = (block_at(first_entry + step, offset, STRIDE) * _PAGE + column)[None, :] <= position[:, None]
                scores = tl.where(seen, scores, -float("inf"))
            best = tl.where(lane == step, tl.max(scores, 1)[:, None], best)

        block, own = block_at(first_entry + lane, offset, STRIDE), (position // _PAGE)[:, None]
        ranks = tl.where((block > own - LOCAL) | (block < INITIAL), _FORCED, _rank_of(best))
        ranks = tl.where(block <= own, ranks, _ABSENT)
        place = row * max_segments + segment
        tl.store(block_ranks + place[:, None] * _SEGMENT + lane, ranks, real[:, None])
        tl.store(segment_ranks + place, tl.max(ranks, 1), real)
        if segment == 0:
            tl.store(segment_counts + row, tl.cdiv(own_length(position + 1, offset, STRIDE), _SEGMENT * _PAGE), real)


@triton.jit
def _take_best(ranks: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """The `ids` of each row's COUNT highest ranks, ties going to the lowest id; then -1."""
    slot = tl.arange(0, SLOTS)[None, :]
    taken = tl.full((ranks.shape[0], SLOTS), -1, tl.int32)
    for turn in tl.static_range(COUNT):
        top = tl.max(ranks, 1)[:, None]
        best_id = tl.min(tl.where(ranks == top, ids, _FORCED), 1)[:, None]
        taken = tl.where((slot == turn) & (top > _ABSENT), best_id, taken)
        ranks = tl.where(ids == best_id, _ABSENT, ranks)
    return taken


@triton.jit(do_not_specialize=["num_rows", "offset", "max_segments"])
def _top_blocks_kernel(
    block_ranks: tl.tensor,
    segment_ranks: tl.tensor,
    segment_counts: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    offset: tl.tensor,
    max_segments: tl.tensor,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    AS_CANDIDATES: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    real = row < num_rows
    segment = tl.arange(0, SEGMENTS)[None, :]
    ranks = tl.load(
        segment_ranks + row * max_segments + segment, segment < tl.load(segment_counts + row, real, 0), _ABSENT
    )
    best_segments = _take_best(ranks, segment, TOP_K, SLOTS)

    candidates = best_segments[:, :, None] * _SEGMENT + tl.arange(0, _SEGMENT)[None, None, :]
    candidates = tl.reshape(candidates, (ROWS, SLOTS * _SEGMENT))
    ranks = tl.load(block_ranks + row * max_segments * _SEGMENT + candidates, candidates >= 0, _ABSENT)
    blocks = _take_best(ranks, candidates, TOP_K, SLOTS)

    slot = tl.arange(0, SLOTS)[None, :]
    if AS_CANDIDATES:  # an unused slot's key is NO_CANDIDATE
        upper = tl.load(block_ranks + row * max_segments * _SEGMENT + blocks, blocks >= 0, _ABSENT)
        lower = tl.where(blocks >= 0, _LAST_BLOCK - block_at(tl.maximum(blocks, 0), offset, STRIDE), 0)
        tl.store(out + row * TOP_K + slot, upper.to(tl.int64) * 2**32 + lower, real & (slot < TOP_K))
    else:
        order = tl.where(blocks < 0, 2**30 + slot, blocks)
        sorted_slot = tl.sum((order[:, None, :] < order[:, :, None]).to(tl.int32), 2)
        tl.store(out + row * TOP_K + sorted_slot, blocks, real & (slot < TOP_K))


def select_blocks(
    chip: Chip,
    index_queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    as_candidates: bool = False,
) -> Tensor:
    """`Ops.select_blocks`, or with `as_candidates`, `Ops.block_candidates`."""
    indexer, heads = spec.indexer, spec.index_heads
    assert indexer is not None
    dtype = torch.int64 if as_candidates else torch.int32
    out = index_queries.new_empty(len(index_queries), heads, indexer.top_k, dtype=dtype)
    if not len(out):
        return out
    max_segments = max(1, cdiv(batch.own_blocks(batch.max_seq_len), _SEGMENT_BLOCKS))
    limit = min(len(out), max(1, WORKSPACE_BYTES // (heads * max_segments * (_SEGMENT_BLOCKS + 1) * 4)))
    block_ranks = out.new_empty(limit * heads, max_segments * _SEGMENT_BLOCKS, dtype=torch.int32)
    workspace = (block_ranks, block_ranks.new_empty(limit * heads, max_segments), block_ranks.new_empty(limit * heads))
    for tokens, part in slices(batch, len(out), limit):
        queries, num_seqs = index_queries[tokens], len(part.seq_lens)
        num_rows = len(queries) * heads
        tile = tiles.scan_tile(chip, queries.dtype, part.max_query_len * heads)
        max_items = (num_rows // tile.rows + num_seqs) * max_segments
        _scan_kernel[(min(max_items, chip.num_sms * (8 if part.max_query_len == 1 else 32)),)](
            queries, cache.index_keys, *workspace,
            part.query_starts, part.seq_lens, part.block_tables, part.block_tables.stride(0), num_seqs, part.offset,
            max_segments, HEADS=heads, DIM=indexer.head_dim, LOCAL=indexer.local_blocks, INITIAL=indexer.initial_blocks,
            CHANNELS=padded(indexer.head_dim), STRIDE=part.stride, SEQS=sequence_capacity(part), ROWS=tile.rows,
            **tile.options(chip),
        )  # fmt: skip
        rows = tiles.rows_per_program(out, 1)
        _top_blocks_kernel[(cdiv(num_rows, rows),)](
            *workspace, out[tokens], num_rows, part.offset, max_segments,
            TOP_K=indexer.top_k, SLOTS=padded(indexer.top_k), SEGMENTS=padded(max_segments, 512), ROWS=rows,
            STRIDE=part.stride, AS_CANDIDATES=as_candidates, num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
    return out
