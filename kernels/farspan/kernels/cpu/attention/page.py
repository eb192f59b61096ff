"""Attention over one page, the step from which dense and sparse attention are both built."""

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.attention.batch import NO_WINDOW, Run, block_at
from farspan.kernels.cpu.attention.cache import pages_address
from farspan.kernels.cpu.attention.routines import PageFormat, PageRoutines, page_routines_address, read_routines
from farspan.kernels.cpu.attention.softmax import SCORE_ROWS, SCORE_STRIDE
from farspan.kernels.cpu.gemm.description import BLEND, CACHE_LINE, OVERWRITE
from farspan.kernels.cpu.gemm.matmul import (
    LOG2_E,
    Operand,
    from_row,
    multiply,
    open_panels,
    pack_a,
    read_matmul,
    row_stride,
)
from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, int32s, invoke, native
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.specs import PAGE_SIZE, AttentionSpec, LayerCache


class Layer(NamedTuple):
    routines: int
    queries: int
    out: int
    keys: int
    values: int
    kv_heads: int
    group: int
    head_dim: int
    value_dim: int
    window: int
    sinks: int  # or 0
    scale: float
    partial: int  # whether each head's result is followed by its log-sum-exp


class Rows(NamedTuple):
    """The packed queries of one KV head, `group` rows per token, with their softmax states and the thread's buffer."""

    buffer: int
    queries: Operand
    states: Operand


class Page(NamedTuple):
    """One head's key and value panels of one block, in the layout that tiles read."""

    entry: int  # in the run's table
    keys: Operand
    values: Operand


def describe_layer(
    form: PageFormat,
    queries: Tensor,
    spec: AttentionSpec,
    cache: LayerCache,
    sinks: Tensor | None = None,
    partial: bool = False,
) -> tuple[Layer, Tensor]:
    """The checked addresses and sizes of one attention call, and its new output tensor."""
    tokens, kv_heads, head_dim = queries.shape[0], spec.num_kv_heads, spec.head_dim
    shape = (spec.num_heads, spec.value_dim + 1) if partial else (spec.num_heads * spec.value_dim,)
    routines, out = page_routines_address(form), new_result(tokens, *shape)
    start = address(queries, (tokens, spec.num_heads, head_dim))
    keys = pages_address(cache.keys, kv_heads, head_dim, form.keys.dtype)
    values = pages_address(cache.values, kv_heads, spec.value_dim, form.values.dtype)
    sizes = kv_heads, spec.group_size, head_dim, spec.value_dim, spec.window or NO_WINDOW
    sinks_start = optional_address(sinks, (spec.num_heads,))
    return Layer(routines, start, out.data_ptr(), keys, values, *sizes, sinks_start, spec.scale, partial), out


@native
def state_stride(layer: Layer) -> int:
    return 4 * layer.value_dim + CACHE_LINE


@native
def rows_bytes(layer: Layer, tokens: int) -> int:
    """The bytes of scratch memory that `pack_queries` needs."""
    query_bytes = 4 * layer.head_dim + CACHE_LINE
    return read_routines(layer.routines).buffer_bytes + tokens * layer.group * (query_bytes + state_stride(layer))


@native
def pack_queries(layer: Layer, run: Run, head: int, memory: int) -> Rows:
    """Pack the run's queries for KV head `head`, and clear their states."""
    matmul, count = read_matmul(read_routines(layer.routines).key_matmul), run.queries * layer.group
    states = Operand(memory + read_routines(layer.routines).buffer_bytes, state_stride(layer))
    queries = Operand(states.start + count * states.stride, row_stride(matmul.rows, layer.head_dim))
    for row in range(count):
        source = layer.queries + _head_number(layer, run, head, row) * layer.head_dim * 4
        pack_a(matmul, queries.start + row * queries.stride, source, layer.head_dim, layer.scale * LOG2_E)
    clear_states(layer, states.start, count)
    return Rows(memory, queries, states)


@native
def clear_states(layer: Layer, states: int, count: int) -> None:
    for row in range(count):
        state = float32s(states + row * state_stride(layer))
        for i in range(layer.value_dim + 2):
            state[i] = 0.0
        state[layer.value_dim] = -math.inf


@native
def merge_states(layer: Layer, states: int, partials: int, count: int) -> None:
    merge, stride = read_routines(layer.routines).merge, state_stride(layer)
    for row in range(count):
        invoke(merge, (states + row * stride, partials + row * stride, layer.value_dim))


@native
def write_output(layer: Layer, run: Run, head: int, states: int) -> None:
    for row in range(run.queries * layer.group):
        state = float32s(states + row * state_stride(layer))
        out = float32s(layer.out + _head_number(layer, run, head, row) * (layer.value_dim + layer.partial) * 4)
        largest, total = state[layer.value_dim], state[layer.value_dim + 1]
        if layer.sinks:
            total += float32(math.exp(float32s(layer.sinks)[head * layer.group + row % layer.group] - largest / LOG2_E))
        factor = float32(1.0) / total
        if layer.partial:
            out[layer.value_dim] = largest / LOG2_E + math.log(total)
            factor = float32(0.0) if total == 0 else factor
        for i in range(layer.value_dim):
            out[i] = state[i] * factor


@native
def _head_number(layer: Layer, run: Run, head: int, row: int) -> int:
    """This row's place among the heads of all tokens, in the queries and in the output."""
    token = run.token + row // layer.group
    return (token * layer.kv_heads + head) * layer.group + row % layer.group


@native
def open_keys(routines: PageRoutines, keys: int, head_dim: int, buffer: int, prefetch_ptr: int) -> Operand:
    matmul, stored = read_matmul(routines.key_matmul), Operand(keys, routines.key_panel_bytes)
    packed = buffer + routines.packed_keys
    return open_panels(matmul, stored, PAGE_SIZE // matmul.width, head_dim, 0, packed, prefetch_ptr)


@native
def open_page(layer: Layer, run: Run, head: int, rows: Rows, entry: int) -> Page:
    """One head's panels of an entry of the table, valid until the next page is opened."""
    routines, (stored_keys, stored_values) = read_routines(layer.routines), _stored(layer, run, head, entry)
    matmul, values = read_matmul(routines.value_matmul), Operand(stored_values, routines.value_panel_bytes)
    keys = open_keys(routines, stored_keys, layer.head_dim, rows.buffer, values.start)
    scales, packed = rows.buffer + routines.value_scales, rows.buffer + routines.packed_values
    return Page(entry, keys, open_panels(matmul, values, layer.value_dim // matmul.width, PAGE_SIZE, scales, packed, 0))


@native
def _stored(layer: Layer, run: Run, head: int, entry: int) -> tuple[int, int]:
    """The addresses of a head's keys and values in the cache."""
    routines, place = read_routines(layer.routines), int32s(run.table)[entry] * layer.kv_heads + head
    return layer.keys + place * routines.head_bytes, layer.values + place * routines.value_head_bytes


@native
def attend_page(
    layer: Layer, run: Run, head: int, rows: Rows, first: int, count: int, page: Page, prefetch: int
) -> None:
    """Accumulate `page` into the states of `count` of the run's queries, starting at query `first`.

    Each must see some of its tokens. Meanwhile entry `prefetch` is prefetched, unless it is the page's own.
    """
    routines, head_dim = read_routines(layer.routines), layer.head_dim
    key_matmul, value_matmul = read_matmul(routines.key_matmul), read_matmul(routines.value_matmul)
    next_keys, next_values = _stored(layer, run, head, prefetch) if prefetch != page.entry else (0, 0)
    first_visible = run.position - block_at(run, page.entry) * PAGE_SIZE + 1  # tokens of this page, before capping
    scores, factors = Operand(rows.buffer, SCORE_STRIDE), rows.buffer + routines.factors
    scales, value_panels = rows.buffer + routines.value_scales, layer.value_dim // value_matmul.width

    end = (first + count) * layer.group
    for start in range(first * layer.group, end, SCORE_ROWS):
        height = min(SCORE_ROWS, end - start)
        queries, states = from_row(rows.queries, start), from_row(rows.states, start)
        visible = min(PAGE_SIZE, first_visible + (start + height - 1) // layer.group)
        with_keys, with_values = next_keys, next_values
        if not value_matmul.pack_b and (count * layer.group <= key_matmul.tile_rows or not next_keys):
            with_keys, with_values = page.values.start, next_keys  # each GEMM prefetches for the next one

        panels = cdiv(visible, key_matmul.width)
        multiply(key_matmul, queries, height, page.keys, panels, head_dim, scores, OVERWRITE, 0, with_keys, False)
        for row in range(height if first_visible < PAGE_SIZE else 0):
            mask_scores(from_row(scores, row).start, first_visible + (start + row) // layer.group)
        first_hidden = first_visible + start // layer.group - layer.window  # tokens that lie before the window
        for row in range(height if first_hidden + height > 0 else 0):
            hidden = float32s(from_row(scores, row).start)
            for token in range(first_visible + (start + row) // layer.group - layer.window):
                hidden[token] = -math.inf
        totals = states.start + 4 * layer.value_dim
        invoke(routines.softmax_update, (scores.start, height, totals, states.stride, factors, scales))
        multiply(
            value_matmul, scores, height, page.values, value_panels, visible, states, BLEND, factors, with_values, False
        )


@native
def mask_scores(row: int, visible: int) -> None:
    for token in range(visible, PAGE_SIZE):
        float32s(row)[token] = -math.inf
