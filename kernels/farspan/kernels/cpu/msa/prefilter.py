"""A cheap proof that a block cannot enter a row's ranking, so that its exact score need not be computed.

Queries and keys are scaled to a norm of at most `r` and rounded to bytes, which AVX2 multiplies several times as fast
as floats. With `q = Q + dq` and `k = K + dk` after scaling, `q.k = Q.K + dq.k + Q.dk <= Q.K + |dq| r + |Q| |dk|`.
A row is dropped only when that bound is below its lowest score, so the selection is the one made without the screen.

`r` keeps `Q.K` within 16 bits. Partial sums may wrap around, which leaves the total right.
"""

import functools
import math
from typing import NamedTuple

from llvmlite import ir

from farspan.kernels.cpu.gemm import fp8
from farspan.kernels.cpu.gemm.tiles.fma import CACHE_LINE, TILE_ROWS, TileFormat
from farspan.kernels.cpu.msa.topk import lowest_score, ranking_bytes
from farspan.kernels.cpu.runtime.emitter import (
    F32,
    I16,
    I32,
    I64,
    POINTER,
    ROUNDER,
    Emitter,
    Value,
    Variable,
    load_routines,
)
from farspan.kernels.cpu.runtime.intrinsics import ceil_div, float32s, float64s, int32s, int64s, invoke, native, uint8s
from farspan.kernels.cpu.runtime.memory import permanent_words
from farspan.kernels.specs import PAGE_SIZE

_ROUNDED_NORM = 180.9  # its square fits in 16 bits
_QUERY_LIMIT = 63  # so that a pair of products with bytes up to 255 never saturates
_KEY_LIMIT, _KEY_OFFSET = 127, 128  # keys are the instruction's unsigned operand
_SLACK_PER_CHANNEL = 0.125  # far above what float32 rounding adds to a scaled score, or takes from the bound
_SMALLEST, _LARGEST = 1e-24, 1e24  # squared norms between which nothing overflows or vanishes


class Screen(NamedTuple):
    """One run's routines and memory."""

    measure: int
    quantize: int
    estimate: int
    rows: int
    head_dim: int
    keys: int  # bytes, in panels of four channels a word
    key_facts: int  # float32: each key's squared norm, then its largest squared channel, then `|dk|` squared
    queries: int  # bytes, a row after another, padded to whole tiles
    offsets: int  # int32: what cancels the keys' offset in each row's sums
    estimates: int  # int32: each row's largest `Q.K`
    query_facts: int  # float64: each row's scale, `|dq| r` plus slack, and `|Q|`


@functools.cache
def screen_address(form: TileFormat) -> int:
    """Where the routines' addresses lie for keys in `form`, or 0 if the instruction set has no screen."""
    if not form.isa.byte_dot:
        return 0
    emitters = {"measure": _measure, "quantize": _quantize, "estimate": _estimate}
    routines = {name: functools.partial(emit, form=form) for name, emit in emitters.items()}
    return permanent_words(load_routines(__name__, form, form.isa, routines))


@native
def screen_bytes(rows: int, head_dim: int) -> int:
    size = PAGE_SIZE * (head_dim + 12) + (rows + TILE_ROWS) * (head_dim + 32)
    return ceil_div(size, CACHE_LINE) * CACHE_LINE


@native
def lay_out_screen(routines: int, memory: int, rows: int, head_dim: int) -> Screen:
    table, padded = int64s(routines), rows + TILE_ROWS
    code = (table[0], table[1], table[2]) if routines else (0, 0, 0)
    key_facts = memory + PAGE_SIZE * head_dim
    queries = key_facts + PAGE_SIZE * 12
    offsets = queries + padded * head_dim
    estimates, query_facts = offsets + 4 * padded, offsets + 8 * padded
    return Screen(
        code[0], code[1], code[2], rows, head_dim, memory, key_facts, queries, offsets, estimates, query_facts
    )


@native
def _norm_limit(head_dim: int) -> float:
    return max(1.0, _ROUNDED_NORM - 0.5 * math.sqrt(head_dim))


@native
def quantize_queries(screen: Screen, source: int) -> None:
    head_dim, limit = screen.head_dim, _norm_limit(screen.head_dim)
    for row in range(screen.rows):
        query, facts = float32s(source + row * head_dim * 4), float64s(screen.query_facts + row * 24)
        squares = 0.0
        for i in range(head_dim):
            squares += query[i] * query[i]
        if not _SMALLEST < squares < _LARGEST:
            facts[0] = math.nan  # fails every comparison, so the row is never dropped
            continue
        scale, total, norm, error = limit / math.sqrt(squares), 0, 0, 0.0
        for i in range(head_dim):
            level = max(-_QUERY_LIMIT, min(_QUERY_LIMIT, math.floor(query[i] * scale + 0.5)))
            uint8s(screen.queries)[row * head_dim + i] = level & 0xFF
            total, norm, error = total + level, norm + level * level, error + (query[i] * scale - level) ** 2
        int32s(screen.offsets)[row] = -_KEY_OFFSET * total & 0xFFFF
        facts[0], facts[1], facts[2] = scale, math.sqrt(error) * limit + _SLACK_PER_CHANNEL * head_dim, math.sqrt(norm)


@native
def screen_block(screen: Screen, keys: int, following: int, rankings: int, top_k: int, out: int) -> int:
    """List at `out` the rows whose rankings the block might enter, and return their count. Prefetches `following`."""
    facts = float32s(screen.key_facts)
    invoke(screen.measure, (keys, screen.head_dim, screen.key_facts))
    norm, peak, finite = facts[0], facts[PAGE_SIZE], True
    for key in range(PAGE_SIZE):
        norm, peak = max(norm, facts[key]), max(peak, facts[PAGE_SIZE + key])
        finite &= facts[key] < _LARGEST
    scale = error = math.nan
    if finite and norm > _SMALLEST:
        scale, error = min(_norm_limit(screen.head_dim) / math.sqrt(norm), _KEY_LIMIT / math.sqrt(peak)), 0.0
        invoke(screen.quantize, (keys, screen.head_dim, scale, screen.keys, screen.key_facts + 8 * PAGE_SIZE))
        for key in range(PAGE_SIZE):
            error = max(error, facts[2 * PAGE_SIZE + key])
        error, tiles = math.sqrt(error), ceil_div(screen.rows, TILE_ROWS)
        arguments = (screen.queries, screen.offsets, tiles, screen.keys, screen.head_dim, screen.estimates, following)
        invoke(screen.estimate, arguments)

    count = 0
    for row in range(screen.rows):
        query = float64s(screen.query_facts + row * 24)
        bound = int32s(screen.estimates)[row] + query[1] + query[2] * error
        int64s(out)[count] = row
        count += not bound < lowest_score(rankings + row * ranking_bytes(top_k), top_k) * query[0] * scale
    return count


def _four_channels(e: Emitter, form: TileFormat, panel: Value, group: Value, vector: int) -> list[Value]:
    steps, first = 4 // form.step_depths, vector * e.isa.lanes * form.step_bytes // form.width
    places = [panel + (group * steps + step) * form.step_bytes + first for step in range(steps)]
    if form.value_bytes == 4:
        return [e.load(place) for place in places]
    if form.value_bytes == 1:
        parts = [fp8.widen(e, place, e.isa.lanes, second) for place in places for second in (False, True)]
        return [part * 2.0**fp8.WIDENED_SHIFT for (part,) in parts]
    return [half(e.load(place, e.words)) for place in places for half in (e.low_halves, e.high_halves)]


def _measure(e: Emitter, form: TileFormat) -> None:
    keys, head_dim, facts = e.parameters(POINTER, I64, POINTER)
    vectors = range(form.width // e.isa.lanes)
    for panel in e.loop(head_dim.like(PAGE_SIZE // form.width)):
        start = keys + panel * head_dim * (form.width * form.value_bytes)
        norms, peaks = ([Variable(e.constant(0.0)) for _ in vectors] for _ in range(2))
        for group in e.loop(head_dim >> 2):
            for vector in vectors:
                a, b, c, d = (channel * channel for channel in _four_channels(e, form, start, group, vector))
                norms[vector].value += (a + b) + (c + d)
                peaks[vector].value = peaks[vector].value.at_least(a.at_least(b).at_least(c.at_least(d)))
        for vector in vectors:
            place = facts + panel * (4 * form.width) + vector * e.vector_bytes
            e.store(place, norms[vector].value)
            e.store(place + 4 * PAGE_SIZE, peaks[vector].value)


def _quantize(e: Emitter, form: TileFormat) -> None:
    keys, head_dim, scale, out, errors = e.parameters(POINTER, I64, F32, POINTER, POINTER)
    vectors, scale = range(form.width // e.isa.lanes), e.spread(scale)
    rounder_bits = e.constant(ROUNDER).bits_as(e.words)
    for panel in e.loop(head_dim.like(PAGE_SIZE // form.width)):
        start = keys + panel * head_dim * (form.width * form.value_bytes)
        totals = [Variable(e.constant(0.0)) for _ in vectors]
        for group in e.loop(head_dim >> 2):
            for vector in vectors:
                word, squares = e.constant(0, e.words), e.constant(0.0)
                for byte, channel in enumerate(_four_channels(e, form, start, group, vector)):
                    rounded = e.fma(channel, scale, ROUNDER + _KEY_OFFSET)
                    error = e.fma(channel, scale, rounded.like(ROUNDER + _KEY_OFFSET) - rounded)
                    word += (rounded.bits_as(e.words) - rounder_bits) << 8 * byte
                    squares = e.fma(error, error, squares)
                totals[vector].value += squares
                e.store(out + (panel * head_dim + group * 4) * form.width + vector * e.vector_bytes, word)
        for vector in vectors:
            e.store(errors + panel * (4 * form.width) + vector * e.vector_bytes, totals[vector].value)


def _estimate(e: Emitter, form: TileFormat) -> None:
    kinds = (POINTER, POINTER, I64, POINTER, I64, POINTER, POINTER)
    queries, offsets, tiles, keys, head_dim, out, following = e.parameters(*kinds)
    shorts, octets = ir.VectorType(I16, 2 * e.isa.lanes), ir.VectorType(ir.IntType(8), 4 * e.isa.lanes)
    rows, vectors, panels = range(TILE_ROWS), range(form.width // e.isa.lanes), PAGE_SIZE // form.width
    pace = (tiles + CACHE_LINE * form.value_bytes - 1) / tiles
    best = e.stack(TILE_ROWS * e.vector_bytes)
    for tile in e.loop(tiles):
        starts = [e.opaque(queries + (tile * TILE_ROWS + row) * head_dim) for row in rows]
        for row in rows:
            e.store(best + row * e.vector_bytes, e.constant(-(1 << 31), e.words))
        for panel in e.loop(tiles.like(panels)):
            e.fence()
            first = [e.spread(e.load(offsets + (tile * TILE_ROWS + row) * 4, I32)).bits_as(shorts) for row in rows]
            sums = [[Variable(first[row]) for _ in vectors] for row in rows]
            for group in e.loop(head_dim >> 2):
                step = panel * (head_dim >> 2) + group
                e.prefetch(following + (tile * panels * (head_dim >> 2) + step) * pace)
                columns = [e.load(keys + step * (4 * form.width) + v * e.vector_bytes, octets) for v in vectors]
                for start, totals in zip(starts, sums, strict=True):
                    levels = e.spread(e.load(start + group * 4, I32)).bits_as(octets)
                    for total, column in zip(totals, columns, strict=True):
                        total.value += e.call("llvm.x86.avx2.pmadd.ub.sw", shorts, column, levels)
            for row in rows:
                largest = e.load(best + row * e.vector_bytes, e.words)
                for total in sums[row]:
                    halves = total.value.bits_as(e.words)
                    largest = largest.at_least(halves + (halves << 16))  # a key's two sums meet in the high half
                e.store(best + row * e.vector_bytes, largest)
        for row in rows:
            largest = e.first_lane(e.across_lanes(e.load(best + row * e.vector_bytes, e.words), Value.at_least))
            e.store(out + (tile * TILE_ROWS + row) * 4, Value(e.builder, e.builder.ashr(largest.raw, I32(16))))
