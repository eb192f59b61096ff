"""Block selection on the CPU. Scores live only as long as it takes to find their block's largest.

A task scores a run of queries against a range of blocks and keeps each row's best. Score and block number order all
blocks strictly, so the best of the ranges' best are the same however the ranges are cut.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.attention.cpu_batch import (
    BAD_BATCH,
    RUN_BYTES,
    Batch,
    Run,
    cut_runs,
    describe_batch,
    is_sound,
    read_run,
)
from farspan.kernels.attention.cpu_cache import pages_address
from farspan.kernels.attention.cpu_page import SCORE_STRIDE, hide_scores, read_routines
from farspan.kernels.cpu.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.memory import address, new_result
from farspan.kernels.cpu.native import ceil_div, float32s, int32s, int64s, invoke, native
from farspan.kernels.cpu.pool import out_of_room, parallel, reserve, thread_count
from farspan.kernels.linear.cpu_routines import (
    Operand,
    panel_bytes,
    read_matmul,
    stage,
    staged_stride,
    tile_routine,
    tile_span,
)
from farspan.kernels.linear.cpu_tiles import CACHE_LINE, OVERWRITE, TILE_ROWS
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache

_RUN_ROWS = 128
_TASKS_PER_THREAD = 16
_FEWEST_BLOCKS = 8  # in a range
_SCORE_BYTES = TILE_ROWS * SCORE_STRIDE + CACHE_LINE  # a tile's scores, then each row's largest
_NO_BLOCK = (1 << 31) - 1


class _Indexer(NamedTuple):
    routines: int
    queries: int
    keys: int
    heads: int
    head_dim: int
    top_k: int
    local_blocks: int
    initial_blocks: int
    out: int


class _Select(NamedTuple):
    indexer: _Indexer
    batch: Batch


class _Plan(NamedTuple):
    runs: int
    first_tasks: int  # the address of each run's first task number, and then of the task count
    task_runs: int  # the address of each task's run number
    lists: Operand  # for each task, each row's best blocks: `top_k` float32 scores, then their int32 numbers
    scratch: Operand


def select_blocks(
    threads: ThreadPool,
    routines: int,
    dtype: torch.dtype,
    index_queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
) -> Tensor:
    assert spec.indexer is not None
    tokens, heads, head_dim = index_queries.shape[0], spec.num_kv_heads, spec.indexer.head_dim
    out = new_result(tokens, heads, spec.indexer.top_k, dtype=torch.int32)
    indexer = _Indexer(
        routines=routines,
        queries=address(index_queries, (tokens, heads, head_dim)),
        keys=pages_address(cache.index_keys, 1, head_dim, dtype),
        heads=heads,
        head_dim=head_dim,
        top_k=spec.indexer.top_k,
        local_blocks=spec.indexer.local_blocks,
        initial_blocks=spec.indexer.initial_blocks,
        out=out.data_ptr(),
    )
    if _select_blocks(threads, _Select(indexer, describe_batch(batch, tokens, cache.keys.shape[0]))):
        raise IndexError(BAD_BATCH)
    return out


@Kernel
def _select_blocks(context: int, a: _Select) -> int:
    if not is_sound(a.batch):
        return 1
    indexer, threads = a.indexer, thread_count(context)
    most_queries = max(1, min(a.batch.tokens, _RUN_ROWS // indexer.heads))
    scratch_bytes = _SCORE_BYTES + most_queries * indexer.heads * (4 * indexer.head_dim + CACHE_LINE)
    scratch = Operand(reserve(context, threads * scratch_bytes), scratch_bytes)
    runs, first_tasks = reserve(context, a.batch.tokens * RUN_BYTES), reserve(context, 8 * a.batch.tokens + 8)
    if out_of_room(context):
        return 0
    count, work = cut_runs(a.batch, most_queries, runs), 0
    for index in range(count):
        work += _work(indexer, read_run(runs, index))
    tasks = 0
    for index in range(count):
        run = read_run(runs, index)
        int64s(first_tasks)[index] = tasks
        share = ceil_div(_work(indexer, run) * _TASKS_PER_THREAD * threads, work)
        tasks += min(share, ceil_div(_block_count(run), _FEWEST_BLOCKS))
    int64s(first_tasks)[count] = tasks

    list_bytes = ceil_div(most_queries * indexer.heads * indexer.top_k * 8, CACHE_LINE) * CACHE_LINE
    lists = Operand(reserve(context, tasks * list_bytes), list_bytes)
    plan = _Plan(runs, first_tasks, reserve(context, 8 * tasks), lists, scratch)
    if out_of_room(context):
        return 0
    for index in range(count):
        for task in range(int64s(first_tasks)[index], int64s(first_tasks)[index + 1]):
            int64s(plan.task_runs)[task] = index
    parallel(context, _score_task, tasks, (indexer, plan))
    parallel(context, _finish_task, count, (indexer, plan))
    return 0


@native
def _block_count(run: Run) -> int:
    return run.position // PAGE_SIZE + 1


@native
def _work(indexer: _Indexer, run: Run) -> int:
    return _block_count(run) * ceil_div(run.queries * indexer.heads, TILE_ROWS)


@native
def _score_task(task: int, thread: int, indexer: _Indexer, plan: _Plan) -> None:
    index = int64s(plan.task_runs)[task]
    run, first_task = read_run(plan.runs, index), int64s(plan.first_tasks)[index]
    part, parts, blocks = task - first_task, int64s(plan.first_tasks)[index + 1] - first_task, _block_count(run)
    rows, top_k, lists = run.queries * indexer.heads, indexer.top_k, plan.lists.start + task * plan.lists.stride
    matmul = read_matmul(read_routines(indexer.routines).key_matmul)
    scores = plan.scratch.start + thread * plan.scratch.stride
    queries = Operand(scores + _SCORE_BYTES, staged_stride(matmul, indexer.head_dim))
    for row in range(rows):
        source = indexer.queries + (run.token * indexer.heads + row) * indexer.head_dim * 4
        stage(matmul, queries.start + row * queries.stride, source, indexer.head_dim, 1.0)
        for rank in range(top_k):
            float32s(lists)[2 * row * top_k + rank] = -math.inf
            int32s(lists)[(2 * row + 1) * top_k + rank] = _NO_BLOCK

    for block in range(blocks * part // parts, blocks * (part + 1) // parts):
        if blocks <= top_k or block < indexer.initial_blocks or block >= blocks - indexer.local_blocks:
            for row in range(rows):
                _offer(lists + row * 8 * top_k, top_k, math.inf, block)
        else:
            _score_block(indexer, run, queries, block, scores, lists)


@native
def _score_block(indexer: _Indexer, run: Run, queries: Operand, block: int, scores: int, lists: int) -> None:
    routines = read_routines(indexer.routines)
    matmul, table, last = read_matmul(routines.key_matmul), int32s(run.table), _block_count(run) - 1
    panel, panels = panel_bytes(matmul, indexer.head_dim), PAGE_SIZE // matmul.width
    keys = indexer.keys + table[block] * panels * panel
    following = indexer.keys + table[min(block + 1, last)] * panels * panel
    rows, top_k, largest = run.queries * indexer.heads, indexer.top_k, scores + TILE_ROWS * SCORE_STRIDE
    tiles = ceil_div(rows, TILE_ROWS)
    pace = ceil_div(CACHE_LINE, tiles)
    for tile in range(tiles):
        first, height = tile_span(rows, tile)
        a, ahead = queries.start + first * queries.stride, following - keys + panel * tile // tiles
        invoke(
            tile_routine(matmul, height),
            (a, queries.stride, keys, panel, panels, indexer.head_dim, scores, SCORE_STRIDE, OVERWRITE, 0, ahead, pace),
        )
        for row in range(height if block == last else 0):
            hide_scores(scores + row * SCORE_STRIDE, run.position % PAGE_SIZE + 1 + (first + row) // indexer.heads)
        invoke(routines.maximum, (scores, SCORE_STRIDE, height, largest))
        for row in range(height):
            score, best = float32s(largest)[row], lists + (first + row) * 8 * top_k
            if not score < float32s(best)[top_k - 1]:
                _offer(best, top_k, score if score == score else -math.inf, block)


@native
def _offer(best: int, top_k: int, score: float, block: int) -> None:
    """Insert into a row's list, which is sorted by falling score and then by rising block."""
    scores, blocks = float32s(best), int32s(best + 4 * top_k)
    rank = top_k
    while rank > 0 and (score > scores[rank - 1] or (score == scores[rank - 1] and block < blocks[rank - 1])):
        if rank < top_k:
            scores[rank], blocks[rank] = scores[rank - 1], blocks[rank - 1]
        rank -= 1
    if rank < top_k:
        scores[rank], blocks[rank] = score, block


@native
def _finish_task(index: int, _: int, indexer: _Indexer, plan: _Plan) -> None:
    """Merge a run's lists into the first, and write them out in block order."""
    run, top_k = read_run(plan.runs, index), indexer.top_k
    first_task, end_task = int64s(plan.first_tasks)[index], int64s(plan.first_tasks)[index + 1]
    for row in range(run.queries * indexer.heads):
        best = plan.lists.start + first_task * plan.lists.stride + row * 8 * top_k
        for part in range(1, end_task - first_task):
            other = best + part * plan.lists.stride
            for rank in range(top_k):
                _offer(best, top_k, float32s(other)[rank], int32s(other)[top_k + rank])
        blocks, out = int32s(best + 4 * top_k), int32s(indexer.out + (run.token * indexer.heads + row) * top_k * 4)
        for rank in range(top_k):
            out[rank] = -1
        for rank in range(min(top_k, _block_count(run))):
            place = 0
            for other in range(top_k):
                place += blocks[other] < blocks[rank]
            out[place] = blocks[rank]
