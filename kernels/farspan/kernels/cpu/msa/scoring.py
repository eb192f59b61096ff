"""Scores a run of index queries against a range of blocks, into each row's ranking."""

import math
from typing import NamedTuple

from farspan.kernels.cpu.attention.batch import Run, block_count
from farspan.kernels.cpu.attention.page import hide_scores, read_routines
from farspan.kernels.cpu.attention.softmax import SCORE_STRIDE
from farspan.kernels.cpu.gemm.matmul import (
    Operand,
    panel_bytes,
    prefetch_share,
    read_matmul,
    stage,
    staged_stride,
    tile_routine,
    tile_span,
)
from farspan.kernels.cpu.gemm.tiles.fma import CACHE_LINE, OVERWRITE, TILE_ROWS
from farspan.kernels.cpu.msa.prefilter import lay_out_screen, quantize_queries, screen_block, screen_bytes
from farspan.kernels.cpu.msa.topk import lowest_score, offer, ranking_bytes
from farspan.kernels.cpu.runtime.intrinsics import ceil_div, float32s, int32s, int64s, invoke, native
from farspan.kernels.specs import PAGE_SIZE

_SCORE_BYTES = TILE_ROWS * SCORE_STRIDE + CACHE_LINE  # a tile's scores, then each row's largest
_SCREEN_FROM_ROWS = 32  # fewer do not pay for quantizing the keys
_SCREEN_FROM_BLOCKS = 256  # in fewer, too many make it through
_SCREEN_PAUSE = 16  # blocks that go unscreened after one for which the screen passed most rows


class Indexer(NamedTuple):
    routines: int
    screen: int  # or 0
    queries: int
    keys: int
    heads: int
    head_dim: int
    top_k: int
    local_blocks: int
    initial_blocks: int


@native
def scoring_bytes(indexer: Indexer, rows: int) -> int:
    """The memory that `rank_blocks` needs."""
    staged = 4 * indexer.head_dim + CACHE_LINE
    return _SCORE_BYTES + rows * (2 * staged + CACHE_LINE) + screen_bytes(rows, indexer.head_dim)


@native
def rank_blocks(indexer: Indexer, run: Run, first: int, end: int, rankings: int, memory: int) -> None:
    """Offer blocks `first` to `end` to the rankings of the run's rows, which are its queries' heads."""
    matmul, head_dim, top_k = read_matmul(read_routines(indexer.routines).key_matmul), indexer.head_dim, indexer.top_k
    rows, blocks, stride = run.queries * indexer.heads, block_count(run), staged_stride(matmul, head_dim)
    queries = Operand(memory + _SCORE_BYTES, stride)
    passed = Operand(queries.start + rows * stride, stride)
    passed_rows = passed.start + rows * stride
    screen = lay_out_screen(indexer.screen, passed_rows + rows * CACHE_LINE, rows, head_dim)
    screening = indexer.screen != 0 and rows >= _SCREEN_FROM_ROWS and blocks >= _SCREEN_FROM_BLOCKS

    source = indexer.queries + run.token * indexer.heads * head_dim * 4
    for row in range(rows):
        stage(matmul, queries.start + row * stride, source + row * head_dim * 4, head_dim, 1.0)
    if screening:
        quantize_queries(screen, source)

    table, page_bytes, paused_until = int32s(run.table), PAGE_SIZE * head_dim * matmul.weight_bytes, 0
    for block in range(first, end):
        keys = indexer.keys + table[block] * page_bytes
        following = indexer.keys + table[min(block + 1, blocks - 1)] * page_bytes
        if blocks <= top_k or block < indexer.initial_blocks or block >= blocks - indexer.local_blocks:
            for row in range(rows):
                offer(rankings + row * ranking_bytes(top_k), top_k, math.inf, block)
            continue
        scored, count, numbers = queries, rows, 0
        if screening and paused_until <= block < blocks - 1:
            scored, numbers = passed, passed_rows
            count = screen_block(screen, keys, following, rankings, top_k, numbers)
            for place in range(count):
                _copy(passed.start + place * stride, queries.start + int64s(numbers)[place] * stride, stride)
            if 2 * count > rows:
                paused_until = block + _SCREEN_PAUSE
        _score(indexer, run, block, Operand(keys, following - keys), scored, count, numbers, rankings, memory)


@native
def _copy(target: int, source: int, size: int) -> None:
    for word in range(size // 4):
        int32s(target)[word] = int32s(source)[word]


@native
def _score(
    indexer: Indexer,
    run: Run,
    block: int,
    pages: Operand,  # this block's keys, and the distance to those that come next
    queries: Operand,
    count: int,
    numbers: int,  # the address of each query row's number in the run, or 0 if they are all there
    rankings: int,
    scores: int,
) -> None:
    routines = read_routines(indexer.routines)
    matmul, top_k = read_matmul(routines.key_matmul), indexer.top_k
    panel, panels = panel_bytes(matmul, indexer.head_dim), PAGE_SIZE // matmul.width
    tiles, largest = ceil_div(count, TILE_ROWS), scores + TILE_ROWS * SCORE_STRIDE
    for tile in range(tiles):
        first, height = tile_span(count, tile)
        a = queries.start + first * queries.stride
        product = (a, queries.stride, pages.start, panel, panels, indexer.head_dim, scores, SCORE_STRIDE, OVERWRITE, 0)
        prefetch = prefetch_share(pages.start + pages.stride, panels * panel, tile, tiles)
        invoke(tile_routine(matmul, height), product + prefetch)
        for row in range(height if block == block_count(run) - 1 else 0):
            hide_scores(scores + row * SCORE_STRIDE, run.position % PAGE_SIZE + 1 + (first + row) // indexer.heads)
        invoke(routines.maximum, (scores, height, largest))
        for row in range(height):
            ranking = rankings + (int64s(numbers)[first + row] if numbers else first + row) * ranking_bytes(top_k)
            if not float32s(largest)[row] < lowest_score(ranking, top_k):
                offer(ranking, top_k, float32s(largest)[row], block)
