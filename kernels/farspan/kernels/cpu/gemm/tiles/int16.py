"""The register tile for 16-bit block fixed point.

A block's sum is an exact integer, whatever the tile's shape. It is scaled and added to the blocks before it in float32.
"""

import functools

from llvmlite import ir

from farspan.kernels.cpu.gemm.fixed_point import BLOCK_STEPS, FIXED_BLOCK, FIXED_WIDTH, ROW_HEADER_BYTES, STEP_BYTES
from farspan.kernels.cpu.gemm.tiles.fma import BLEND, NEAR_AHEAD, OVERWRITE, RESUME, TILE_PARAMETERS, TILE_ROWS
from farspan.kernels.cpu.runtime.emitter import F32, I16, I32, Emitter, Routines, Value, Variable

_STEPS_AT_ONCE = 2


def fixed_tile_routines() -> Routines:
    return {f"tile{rows}": functools.partial(_tile, rows=rows) for rows in range(1, TILE_ROWS + 1)}


def _tile(e: Emitter, rows: int) -> None:
    """As `fma._tile`. It can blend only a product that is one block deep."""
    a, a_stride, b, panel_stride, panels, depth, out, out_stride, mode, factors, following, pace = e.parameters(
        *TILE_PARAMETERS
    )
    vectors, own_panels = FIXED_WIDTH // e.isa.lanes, pace.compare("==", 0)
    blocks, turns = (depth + (FIXED_BLOCK - 1)) / FIXED_BLOCK, (depth + 3) >> 2
    block_turns = BLOCK_STEPS // _STEPS_AT_ONCE

    def multiply(first_panel: Value, count: int, block: Value) -> None:
        headers = [a + a_stride * row + block * (ROW_HEADER_BYTES + 2 * FIXED_BLOCK) for row in range(rows)]
        a_rows = [e.opaque(header + ROW_HEADER_BYTES) for header in headers]
        starts = [b + (first_panel + p) * panel_stride + block * ((BLOCK_STEPS + 1) * STEP_BYTES) for p in range(count)]
        places = [start + offset for start in starts for offset in range(0, STEP_BYTES, e.vector_bytes)]
        lines_before = first_panel * (turns * _STEPS_AT_ONCE + blocks) + block * ((BLOCK_STEPS + 1) * count)
        cursors = [
            (following + (lines_before + panel) * pace).unless(own_panels, start + NEAR_AHEAD)
            for panel, start in enumerate(starts)
        ]
        cursor_step = (pace * count).unless(own_panels, STEP_BYTES)
        sums = [[Variable(e.constant(0, e.words)) for _ in range(count * vectors)] for _ in range(rows)]

        for cursor in cursors:
            e.prefetch(cursor)
        for turn in e.loop((turns - block * block_turns).at_most(block_turns)):
            for step in (turn * _STEPS_AT_ONCE + part for part in range(_STEPS_AT_ONCE)):
                for cursor in cursors:
                    e.prefetch(cursor + (step + 1) * cursor_step)
                columns = [place + (step + 1) * STEP_BYTES for place in places]
                _step(e, sums, [a_row + step * 4 for a_row in a_rows], columns)

        def finish(kind: int) -> None:
            for row, (a_row, totals) in enumerate(zip(a_rows, sums, strict=True)):
                scale = e.spread(e.load(a_row + -ROW_HEADER_BYTES, F32))
                if kind == BLEND:
                    old, new = (e.spread(e.load(factors + 8 * row + offset, F32)) for offset in (0, 4))
                for column, (total, column_scales) in enumerate(zip(totals, places, strict=True)):
                    place = out + first_panel * (4 * FIXED_WIDTH) + out_stride * row + column * e.vector_bytes
                    product = Value(e.builder, e.builder.sitofp(total.value.raw, e.floats)) * e.load(column_scales)
                    if kind == OVERWRITE:
                        e.store(place, product * scale)
                    elif kind == BLEND:
                        e.store(place, e.fma(product * scale, new, e.load(place) * old))
                    else:
                        e.store(place, e.fma(product, scale, e.load(place)))

        kind = mode.unless(block.compare(">", 0), RESUME)
        with e.builder.if_else(kind.compare("==", RESUME).raw) as (resuming, otherwise):
            with resuming:
                finish(RESUME)
            with otherwise, e.builder.if_else(kind.compare("==", BLEND).raw) as (blending, overwriting):
                with blending:
                    finish(BLEND)
                with overwriting:
                    finish(OVERWRITE)

    at_once = max(1, 8 // (rows * vectors))
    groups = panels / at_once
    for group in e.loop(groups):
        for block in e.loop(blocks):
            multiply(group * at_once, at_once, block)
    if at_once > 1:
        for panel in e.loop(panels - groups * at_once):
            for block in e.loop(blocks):
                multiply(groups * at_once + panel, 1, block)


def multiply_pairs(e: Emitter, a: Value, b: Value) -> Value:
    """The sum of both products of each lane's int16 pairs."""
    shorts = ir.VectorType(I16, 2 * e.isa.lanes)
    return e.call("llvm.x86.avx2.pmadd.wd", e.words, a.bits_as(shorts), b.bits_as(shorts))


def _step(e: Emitter, sums: list[list[Variable]], a_words: list[Value], places: list[Value]) -> None:
    """Two products, then their two additions: no other order keeps the multipliers as busy, or fits the registers."""
    for first in range(0, len(places), 2):
        columns = [e.load(place, e.words) for place in places[first : first + 2]]
        for a_word, totals in zip(a_words, sums, strict=True):
            pair = e.spread(e.load(a_word, I32))
            products = [e.pinned(multiply_pairs(e, column, pair)) for column in columns]
            for total, product in zip(totals[first : first + 2], products, strict=True):
                total.value = e.pinned(total.value + product)
