"""Attention over one page, the step from which dense and sparse attention are both built."""

import math
from typing import NamedTuple

import torch
from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.attention.batch import Run
from farspan.kernels.cpu.attention.cache import pages_address
from farspan.kernels.cpu.attention.routines import PageRoutines
from farspan.kernels.cpu.attention.softmax import SCORE_STRIDE
from farspan.kernels.cpu.gemm.fixed_point import FIXED_BLOCK, FIXED_WIDTH, fixed_panel_bytes
from farspan.kernels.cpu.gemm.matmul import (
    LOG2_E,
    Operand,
    panel_bytes,
    prefetch_share,
    read_matmul,
    stage,
    staged_stride,
    tile_routine,
    tile_span,
)
from farspan.kernels.cpu.gemm.tiles.fma import BLEND, CACHE_LINE, OVERWRITE, TILE_ROWS
from farspan.kernels.cpu.runtime.intrinsics import ceil_div, float32s, int32s, invoke, native, read_record
from farspan.kernels.cpu.runtime.memory import address
from farspan.kernels.specs import PAGE_SIZE, AttentionSpec, LayerCache

_SCORE_BYTES = TILE_ROWS * SCORE_STRIDE + CACHE_LINE  # a tile's scores, then its blending factors


class Layer(NamedTuple):
    routines: int
    queries: int
    out: int
    keys: int
    values: int
    kv_heads: int
    group: int
    head_dim: int
    scale: float


class Rows(NamedTuple):
    """The staged queries of one KV head, `group` rows a token, with their states.

    `scores` has room for a tile's scores, and after them for a page in fixed point, if the layer needs one.
    """

    scores: int
    queries: Operand
    states: Operand


def describe_layer(
    routines: int, queries: Tensor, out: Tensor, spec: AttentionSpec, cache: LayerCache, dtype: torch.dtype
) -> Layer:
    kv_heads, head_dim = spec.num_kv_heads, spec.head_dim
    start = address(queries, (queries.shape[0], spec.num_heads, head_dim))
    keys = pages_address(cache.keys, kv_heads, head_dim, dtype)
    values = pages_address(cache.values, kv_heads, head_dim, dtype)
    return Layer(routines, start, out.data_ptr(), keys, values, kv_heads, spec.group_size, head_dim, spec.scale)


@native
def read_routines(address: int) -> PageRoutines:
    routines: PageRoutines = read_record(PageRoutines, address)
    return routines


@native
def state_stride(layer: Layer) -> int:
    return 4 * layer.head_dim + CACHE_LINE


@native
def _copy_layout(layer: Layer) -> tuple[int, int, int]:
    """Where the keys, the values and then the values' scales end in a page's fixed-point copy."""
    if not read_routines(layer.routines).fix_keys:
        return 0, 0, 0
    keys = PAGE_SIZE // FIXED_WIDTH * fixed_panel_bytes(layer.head_dim)
    values = keys + layer.head_dim // FIXED_WIDTH * fixed_panel_bytes(PAGE_SIZE)
    return keys, values, values + 4 * PAGE_SIZE


@native
def rows_bytes(layer: Layer, tokens: int) -> int:
    """The memory that `stage_queries` needs."""
    return _SCORE_BYTES + _copy_layout(layer)[2] + tokens * layer.group * 2 * state_stride(layer)


@native
def stage_queries(layer: Layer, run: Run, head: int, memory: int) -> Rows:
    """The run's rows for KV head `head`, with empty states."""
    matmul, count = read_matmul(read_routines(layer.routines).key_matmul), run.queries * layer.group
    states = Operand(memory + _SCORE_BYTES + _copy_layout(layer)[2], state_stride(layer))
    queries = Operand(states.start + count * states.stride, staged_stride(matmul, layer.head_dim))
    for row in range(count):
        source = layer.queries + _offset(layer, run, head, row)
        stage(matmul, queries.start + row * queries.stride, source, layer.head_dim, layer.scale * LOG2_E)
    clear_states(layer, states.start, count)
    return Rows(memory, queries, states)


@native
def clear_states(layer: Layer, states: int, count: int) -> None:
    for row in range(count):
        state = float32s(states + row * state_stride(layer))
        for i in range(layer.head_dim + 2):
            state[i] = 0.0
        state[layer.head_dim] = -math.inf


@native
def merge_states(layer: Layer, states: int, partials: int, count: int) -> None:
    merge, stride = read_routines(layer.routines).merge, state_stride(layer)
    for row in range(count):
        invoke(merge, (states + row * stride, partials + row * stride, layer.head_dim))


@native
def write_output(layer: Layer, run: Run, head: int, states: int) -> None:
    for row in range(run.queries * layer.group):
        state, out = float32s(states + row * state_stride(layer)), float32s(layer.out + _offset(layer, run, head, row))
        factor = float32(1.0) / state[layer.head_dim + 1]
        for i in range(layer.head_dim):
            out[i] = state[i] * factor


@native
def _offset(layer: Layer, run: Run, head: int, row: int) -> int:
    """Bytes from the start of the queries, or of the output, to this row."""
    token = run.token + row // layer.group
    return ((token * layer.kv_heads + head) * layer.group + row % layer.group) * layer.head_dim * 4


@native
def open_page(layer: Layer, run: Run, head: int, rows: Rows, block: int) -> None:
    """Make block `block` the one that `attend_page` can be called for."""
    routines, head_dim, copy = read_routines(layer.routines), layer.head_dim, rows.scores + _SCORE_BYTES
    if not routines.fix_keys:
        return
    place = (int32s(run.table)[block] * layer.kv_heads + head) * PAGE_SIZE * head_dim * 2
    for panel in range(PAGE_SIZE // FIXED_WIDTH):
        for first in range(0, head_dim, FIXED_BLOCK):
            offset = place + (panel * head_dim + first) * FIXED_WIDTH * 2
            target = copy + panel * fixed_panel_bytes(head_dim) + fixed_panel_bytes(first)
            steps = min(FIXED_BLOCK, head_dim - first) // 2
            invoke(routines.fix_keys, (layer.keys + offset, target, steps, layer.values + offset))
    values, scales, _ = _copy_layout(layer)
    invoke(routines.fix_values, (layer.values + place, copy + values, head_dim // FIXED_WIDTH, copy + scales))


@native
def attend_page(layer: Layer, run: Run, head: int, rows: Rows, first: int, count: int, block: int, then: int) -> None:
    """Fold the open block `block` into the states of `count` of the run's queries, starting at its `first`.

    Meanwhile block `then` is prefetched, unless it is the same.
    """
    routines = read_routines(layer.routines)
    key_matmul, value_matmul = read_matmul(routines.key_matmul), read_matmul(routines.value_matmul)
    head_dim, table = layer.head_dim, int32s(run.table)
    head_bytes = PAGE_SIZE * head_dim * key_matmul.weight_bytes
    place = (table[block] * layer.kv_heads + head) * head_bytes
    keys, values, scales = layer.keys + place, layer.values + place, 0
    if routines.fix_keys:
        keys, ends = rows.scores + _SCORE_BYTES, _copy_layout(layer)
        values, scales = keys + ends[0], keys + ends[1]
    next_place = (table[then] * layer.kv_heads + head) * head_bytes
    key_panel, value_panel = panel_bytes(key_matmul, head_dim), panel_bytes(value_matmul, PAGE_SIZE)
    seen_by_first = run.position - block * PAGE_SIZE + 1  # tokens of this page, before capping
    scores, factors = rows.scores, rows.scores + TILE_ROWS * SCORE_STRIDE

    tiles = ceil_div(count * layer.group, TILE_ROWS)
    query_stride, stride = rows.queries.stride, rows.states.stride
    for tile in range(tiles):
        start, height = tile_span(count * layer.group, tile)
        start += first * layer.group
        queries, states = rows.queries.start + start * query_stride, rows.states.start + start * stride
        seen = min(PAGE_SIZE, seen_by_first + (start + height - 1) // layer.group)
        with_keys = prefetch_share(layer.keys + next_place, head_bytes, tile, tiles)
        with_values = prefetch_share(layer.values + next_place, head_bytes, tile, tiles)
        if routines.fix_keys and then == block:
            with_keys = with_values = (0, 0)
        elif tiles == 1 or (tile == 0 and then == block):  # each product fetches for the very next one
            with_keys, with_values = prefetch_share(values, head_bytes, 0, 1), with_keys

        panels = ceil_div(seen, key_matmul.width)
        product = (queries, query_stride, keys, key_panel, panels, head_dim, scores, SCORE_STRIDE, OVERWRITE, 0)
        invoke(tile_routine(key_matmul, height), product + with_keys)
        for row in range(height if seen_by_first < PAGE_SIZE else 0):
            hide_scores(scores + row * SCORE_STRIDE, seen_by_first + (start + row) // layer.group)
        invoke(routines.weigh, (scores, height, states + 4 * head_dim, stride, factors, scales))
        panels = head_dim // value_matmul.width
        product = (scores, SCORE_STRIDE, values, value_panel, panels, seen, states, stride, BLEND, factors)
        invoke(tile_routine(value_matmul, height), product + with_values)


@native
def hide_scores(row: int, seen: int) -> None:
    for token in range(seen, PAGE_SIZE):
        float32s(row)[token] = -math.inf
