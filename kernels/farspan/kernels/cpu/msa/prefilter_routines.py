"""The prefilter's vector routines: they measure a block's keys, round them to bytes, and multiply those."""

import functools

from farspan.kernels.cpu.gemm import fp8
from farspan.kernels.cpu.runtime import amx
from farspan.kernels.cpu.runtime.emitter import F32, I32, I64, POINTER, ROUNDER, Emitter, Value, Variable
from farspan.kernels.cpu.runtime.integer_products import add_byte_products
from farspan.kernels.specs import PAGE_SIZE

KEY_OFFSET = 128  # keys are the instructions' unsigned operand
MAX_TILE_ROWS = 2 * amx.TILE_ROWS

_TILE_ROWS = 6
_ESTIMATE_PARAMETERS = (POINTER, I64, POINTER, I64, POINTER, I64, POINTER, POINTER, I64)
"""`queries, query_stride, offsets, rows, keys, head_dim, out, prefetch_ptr, following_bytes`.

`out` gets each row's largest product with a key, plus its offset. Whole tiles of rows are read and written.
"""


def _four_channels(e: Emitter, value_bytes: int, width: int, panel: Value, group: Value, vector: int) -> list[Value]:
    word_bytes = min(4, 2 * value_bytes)
    steps = 4 * value_bytes // word_bytes
    places = [panel + ((group * steps + step) * width + vector * e.isa.lanes) * word_bytes for step in range(steps)]
    if value_bytes == 4:
        return [e.load(place) for place in places]
    if value_bytes == 1:
        parts = [fp8.widen(e, place, e.isa.lanes, second) for place in places for second in (False, True)]
        return [part * 2.0**fp8.WIDENED_SHIFT for (part,) in parts]
    return [half(e.load(place, e.words)) for place in places for half in (e.low_halves, e.high_halves)]


def measure(e: Emitter, value_bytes: int, width: int) -> None:
    """Write each key's squared norm, then each one's largest squared channel."""
    keys, head_dim, stats = e.parameters(POINTER, I64, POINTER)
    vectors = range(width // e.isa.lanes)
    for panel in e.loop(head_dim.like(PAGE_SIZE // width)):
        start = keys + panel * head_dim * (width * value_bytes)
        norms, peaks = ([Variable(e.constant(0.0)) for _ in vectors] for _ in range(2))
        for group in e.loop(head_dim >> 2):
            for vector in vectors:
                a, b, c, d = (it * it for it in _four_channels(e, value_bytes, width, start, group, vector))
                norms[vector].value += (a + b) + (c + d)
                peaks[vector].value = peaks[vector].value.at_least(a.at_least(b).at_least(c.at_least(d)))
        for vector in vectors:
            place = stats + panel * (4 * width) + vector * e.vector_bytes
            e.store(place, norms[vector].value)
            e.store(place + 4 * PAGE_SIZE, peaks[vector].value)


def quantize(e: Emitter, value_bytes: int, width: int) -> None:
    """Write the keys times `scale` as bytes, and each one's squared rounding error."""
    keys, head_dim, scale, out, errors = e.parameters(POINTER, I64, F32, POINTER, POINTER)
    vectors, scale = range(width // e.isa.lanes), e.broadcast(scale)
    rounder_bits = e.constant(ROUNDER).bits_as(e.words)
    for panel in e.loop(head_dim.like(PAGE_SIZE // width)):
        start = keys + panel * head_dim * (width * value_bytes)
        totals = [Variable(e.constant(0.0)) for _ in vectors]
        for group in e.loop(head_dim >> 2):
            for vector in vectors:
                word, squares = e.constant(0, e.words), e.constant(0.0)
                for byte, channel in enumerate(_four_channels(e, value_bytes, width, start, group, vector)):
                    rounded = e.fma(channel, scale, ROUNDER + KEY_OFFSET)
                    error = e.fma(channel, scale, rounded.like(ROUNDER + KEY_OFFSET) - rounded)
                    word += (rounded.bits_as(e.words) - rounder_bits) << 8 * byte
                    squares = e.fma(error, error, squares)
                totals[vector].value += squares
                e.store(out + (panel * head_dim + group * 4) * width + vector * e.vector_bytes, word)
        for vector in vectors:
            e.store(errors + panel * (4 * width) + vector * e.vector_bytes, totals[vector].value)


def estimate(e: Emitter, narrow: bool) -> None:
    """Compute each row's largest int8 score with `vpdpbusd`, or if `narrow` with `vpmaddubsw`, whose sums may wrap."""
    queries, stride, offsets, count, keys, head_dim, out, prefetch_ptr, size = e.parameters(*_ESTIMATE_PARAMETERS)
    width, groups, tiles = e.isa.panel_width, head_dim >> 2, (count + (_TILE_ROWS - 1)) / _TILE_ROWS
    rows, vectors, panels = range(_TILE_ROWS), range(width // e.isa.lanes), PAGE_SIZE // width
    prefetch_stride = size / (tiles * groups * panels) + 1
    best = e.stack(_TILE_ROWS * e.vector_bytes)
    for tile in e.loop(tiles):
        starts = [e.opaque(queries + (tile * _TILE_ROWS + row) * stride) for row in rows]
        for row in rows:
            e.store(best + row * e.vector_bytes, e.constant(-(1 << 31), e.words))
        for panel in e.loop(tiles.like(panels)):
            e.fence()
            first = [e.broadcast(e.load(offsets + (tile * _TILE_ROWS + row) * 4, I32)) for row in rows]
            sums = [[Variable(first[row] & 0xFFFF if narrow else first[row]) for _ in vectors] for row in rows]
            for group in e.loop(groups):
                step = panel * groups + group
                e.prefetch(prefetch_ptr + (tile * panels * groups + step) * prefetch_stride)
                columns = [e.load(keys + step * (4 * width) + v * e.vector_bytes, e.words) for v in vectors]
                for start, totals in zip(starts, sums, strict=True):
                    levels = e.broadcast(e.load(start + group * 4, I32))
                    for total, column in zip(totals, columns, strict=True):
                        total.value = add_byte_products(e, total.value, column, levels, narrow)
            for row in rows:
                largest = e.load(best + row * e.vector_bytes, e.words)
                for total in sums[row]:  # a key's two narrow sums are added in the high half
                    largest = largest.at_least(total.value + (total.value << 16) if narrow else total.value)
                e.store(best + row * e.vector_bytes, largest)
        for row in rows:
            largest = e.first_lane(e.across_lanes(e.load(best + row * e.vector_bytes, e.words), Value.at_least))
            e.store(out + (tile * _TILE_ROWS + row) * 4, largest.signed_shift(16) if narrow else largest)


def estimate_on_amx(e: Emitter) -> None:
    """`estimate` on AMX, 64 channels per step. Bytes past the head's end are multiplied by the queries' zeros."""
    queries, stride, offsets, count, keys, head_dim, out, prefetch_ptr, size = e.parameters(*_ESTIMATE_PARAMETERS)
    unit, tiles, row_bytes = amx.tile_unit(e), (count + (MAX_TILE_ROWS - 1)) / MAX_TILE_ROWS, 4 * PAGE_SIZE
    unit.configure([count.like(amx.TILE_ROWS)] * amx.TILE_COUNT)
    products, lines = e.stack(MAX_TILE_ROWS * row_bytes), size / (tiles * amx.ROW_BYTES) + 1
    for tile in e.loop(tiles):
        for pair in e.loop(tiles.like(PAGE_SIZE // (2 * e.isa.lanes))):
            for sums in range(4):
                unit.zero(sums)
            for step in e.loop(stride / amx.ROW_BYTES):
                for side in range(2):
                    row, panel = tile * MAX_TILE_ROWS + side * amx.TILE_ROWS, pair * 2 + side
                    unit.load(4 + side, queries + row * stride + step * amx.ROW_BYTES, stride)
                    unit.load(6 + side, keys + panel * head_dim * e.isa.lanes + step * amx.TILE_BYTES, stride.like(64))
                for sums in range(4):
                    unit.dot("int8", sums, 4 + sums // 2, 6 + sums % 2)
            for sums in range(4):
                corner = sums // 2 * amx.TILE_ROWS * row_bytes + sums % 2 * amx.ROW_BYTES
                unit.store(sums, products + pair * (2 * amx.ROW_BYTES) + corner, stride.like(row_bytes))
        for line in e.loop(lines):
            e.prefetch(prefetch_ptr + (tile * lines + line) * amx.ROW_BYTES)
        for row in e.loop(tiles.like(MAX_TILE_ROWS)):
            vectors = [e.load(products + row * row_bytes + at, e.words) for at in range(0, row_bytes, e.vector_bytes)]
            largest = e.first_lane(e.across_lanes(functools.reduce(Value.at_least, vectors), Value.at_least))
            place = (tile * MAX_TILE_ROWS + row) * 4
            e.store(out + place, largest + e.load(offsets + place, I32))
