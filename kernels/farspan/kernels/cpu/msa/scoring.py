"""Scores a run of index queries against a range of blocks, into each row's ranking."""

import math
from typing import NamedTuple

from farspan.kernels.cpu.attention.batch import Run, block_at
from farspan.kernels.cpu.attention.page import mask_scores, open_keys
from farspan.kernels.cpu.attention.routines import read_routines
from farspan.kernels.cpu.attention.softmax import SCORE_ROWS, SCORE_STRIDE
from farspan.kernels.cpu.gemm.description import CACHE_LINE, OVERWRITE
from farspan.kernels.cpu.gemm.matmul import (
    Operand,
    from_row,
    multiply,
    pack_a,
    read_matmul,
    row_stride,
)
from farspan.kernels.cpu.msa.prefilter import filter_block, lay_out_prefilter, prefilter_bytes, quantize_queries
from farspan.kernels.cpu.msa.topk import lowest_score, offer, ranking_bytes
from farspan.kernels.cpu.runtime.intrinsics import float32s, int32s, int64s, invoke, native
from farspan.kernels.specs import PAGE_SIZE

_FILTER_FROM_ROWS = 32  # with fewer, quantizing the keys costs more than it saves
_FILTER_FROM_BLOCKS = 256  # with fewer, too many pass the prefilter
_FILTER_PAUSE = 16  # blocks that go unfiltered after one for which the prefilter passed most rows


class Indexer(NamedTuple):
    routines: int
    prefilter: int  # or 0
    queries: int
    keys: int
    heads: int
    head_dim: int
    top_k: int
    local_blocks: int
    initial_blocks: int


class _Rows(NamedTuple):
    """Packed queries that are to be scored."""

    queries: Operand
    numbers: int  # the address of each one's row number in the run
    total: int


@native
def scoring_bytes(indexer: Indexer, rows: int) -> int:
    """The bytes of scratch memory that `rank_blocks` needs."""
    routines = read_routines(indexer.routines)
    stride = row_stride(read_matmul(routines.key_matmul).rows, indexer.head_dim)
    return routines.buffer_bytes + rows * (2 * stride + CACHE_LINE) + prefilter_bytes(rows, indexer.head_dim)


@native
def rank_blocks(indexer: Indexer, run: Run, first: int, end: int, rankings: int, memory: int) -> None:
    """Offer the blocks of the table's entries `first` to `end` to the run's rows, which are its queries' heads."""
    routines, head_dim, top_k = read_routines(indexer.routines), indexer.head_dim, indexer.top_k
    matmul, rows = read_matmul(routines.key_matmul), run.queries * indexer.heads
    queries = Operand(memory + routines.buffer_bytes, row_stride(matmul.rows, head_dim))
    passed = from_row(queries, rows)
    numbers = from_row(passed, rows).start
    prefilter = lay_out_prefilter(indexer.prefilter, numbers + rows * CACHE_LINE, rows, head_dim)
    filtering = indexer.prefilter != 0 and rows >= _FILTER_FROM_ROWS and run.entries >= _FILTER_FROM_BLOCKS

    source = indexer.queries + run.token * indexer.heads * head_dim * 4
    for row in range(rows):
        pack_a(matmul, from_row(queries, row).start, source + row * head_dim * 4, head_dim, 1.0)
        int64s(numbers)[row] = row
    if filtering:
        quantize_queries(prefilter, source)

    table, passed_numbers, paused_until = int32s(run.table), numbers + 8 * rows, 0
    for entry in range(first, end):
        block = block_at(run, entry)
        # The block is forced on the first rows that see it: it is local to them, or they have few enough blocks.
        forced_until = max(block + indexer.local_blocks, top_k)
        first_scored = _first_row_in(indexer, run, forced_until) if block >= indexer.initial_blocks else rows
        for row in range(_first_row_in(indexer, run, block), first_scored):
            offer(rankings + row * ranking_bytes(top_k), top_k, math.inf, block)
        keys = indexer.keys + table[entry] * routines.head_bytes
        prefetch_ptr = indexer.keys + table[min(entry + 1, run.entries - 1)] * routines.head_bytes
        scored = _Rows(from_row(queries, first_scored), numbers + 8 * first_scored, rows - first_scored)
        if filtering and first_scored == 0 and paused_until <= entry and block < run.position // PAGE_SIZE:
            count = filter_block(
                prefilter, keys, Operand(prefetch_ptr, routines.head_bytes), rankings, top_k, passed_numbers
            )
            for place in range(count):
                row = int64s(passed_numbers)[place]
                _copy(from_row(passed, place).start, from_row(queries, row).start, queries.stride)
            scored = _Rows(passed, passed_numbers, count)
            if 2 * count > rows:
                paused_until = entry + _FILTER_PAUSE
        if scored.total:
            _score(indexer, run, block, keys, prefetch_ptr, scored, rankings, memory)


@native
def _first_row_in(indexer: Indexer, run: Run, block: int) -> int:
    """The run's first row whose query lies in that block or a later one."""
    return min(max(block * PAGE_SIZE - run.position, 0), run.queries) * indexer.heads


@native
def _copy(target: int, source: int, size: int) -> None:
    for word in range(size // 4):
        int32s(target)[word] = int32s(source)[word]


@native
def _score(
    indexer: Indexer, run: Run, block: int, keys: int, prefetch_ptr: int, rows: _Rows, rankings: int, buffer: int
) -> None:
    routines, head_dim, top_k = read_routines(indexer.routines), indexer.head_dim, indexer.top_k
    matmul, panels = read_matmul(routines.key_matmul), open_keys(routines, keys, head_dim, buffer, prefetch_ptr)
    scores, largest, count = Operand(buffer, SCORE_STRIDE), buffer + routines.factors, PAGE_SIZE // matmul.width
    first_visible = run.position - block * PAGE_SIZE + 1  # tokens of this block, before capping
    for first in range(0, rows.total, SCORE_ROWS):
        height, queries = min(SCORE_ROWS, rows.total - first), from_row(rows.queries, first)
        multiply(matmul, queries, height, panels, count, head_dim, scores, OVERWRITE, 0, prefetch_ptr, False)
        numbers = int64s(rows.numbers + 8 * first)
        for row in range(height if first_visible < PAGE_SIZE else 0):
            mask_scores(from_row(scores, row).start, first_visible + numbers[row] // indexer.heads)
        invoke(routines.maximum, (buffer, height, largest))
        for row in range(height):
            ranking = rankings + numbers[row] * ranking_bytes(top_k)
            if not float32s(largest)[row] < lowest_score(ranking, top_k):
                offer(ranking, top_k, float32s(largest)[row], block)
