"""The register tile for 16-bit block fixed point.

A block's sum is an exact integer, whatever the tile's shape. It is scaled and added to the blocks before it in float32.
"""

import functools
from functools import partial

import torch

from farspan.kernels.cpu.gemm.description import BLEND, OVERWRITE, RESUME, TILE_PARAMETERS, Gemm, panel_groups
from farspan.kernels.cpu.gemm.fixed_point import (
    BLOCK_STEPS,
    FIXED_BLOCK,
    FIXED_PANELS,
    FIXED_ROWS,
    FIXED_WIDTH,
    ROW_HEADER_BYTES,
    STEP_BYTES,
    quantize_panels,
    quantize_row,
)
from farspan.kernels.cpu.gemm.tiles.fma import NEAR_AHEAD, TILE_ROWS
from farspan.kernels.cpu.runtime.emitter import F32, I32, Emitter, Value, Variable
from farspan.kernels.cpu.runtime.integer_products import add_pair_products
from farspan.kernels.cpu.runtime.isa import InstructionSet

_STEPS_AT_ONCE = 2


@functools.cache
def int16_gemm(isa: InstructionSet) -> Gemm:
    return Gemm(
        isa,
        torch.int16,
        FIXED_WIDTH,
        rows=FIXED_ROWS,
        panels=FIXED_PANELS,
        stored=FIXED_PANELS,
        tiles=tuple(partial(_tile, rows=rows) for rows in range(1, TILE_ROWS + 1)),
        pack_a=quantize_row,
        prepack_b=quantize_panels,
    )


def _tile(e: Emitter, rows: int) -> None:
    """The micro-kernel for `rows` rows. `BLEND` needs a `k` of at most one block."""
    a, a_stride, _, b, panel_stride, panels, k, out, out_stride, mode, factors, ahead, prefetch_stride = e.parameters(
        *TILE_PARAMETERS
    )
    vectors, ahead = FIXED_WIDTH // e.isa.lanes, ahead.masked_fill(ahead.compare("==", 0), NEAR_AHEAD)
    blocks, turns = (k + (FIXED_BLOCK - 1)) / FIXED_BLOCK, (k + 3) >> 2
    block_turns = BLOCK_STEPS // _STEPS_AT_ONCE

    def multiply(first_panel: Value, count: int, block: Value) -> None:
        headers = [a + a_stride * row + block * (ROW_HEADER_BYTES + 2 * FIXED_BLOCK) for row in range(rows)]
        a_rows = [e.opaque(header + ROW_HEADER_BYTES) for header in headers]
        corner = b + first_panel * panel_stride + block * ((BLOCK_STEPS + 1) * STEP_BYTES)
        starts = [e.opaque(corner + panel_stride * panel) for panel in range(count)]
        places = [start + offset for start in starts for offset in range(0, STEP_BYTES, e.vector_bytes)]
        sums = [[Variable(e.constant(0, e.words)) for _ in range(count * vectors)] for _ in range(rows)]
        cursor = Variable(ahead + block * (BLOCK_STEPS + 1) * (prefetch_stride - STEP_BYTES))  # from the block's start

        def prefetch() -> None:
            for start in starts:
                e.prefetch(start + cursor.value)
            cursor.value = e.opaque(cursor.value + prefetch_stride)

        prefetch()
        for turn in e.loop((turns - block * block_turns).at_most(block_turns)):
            for step in (turn * _STEPS_AT_ONCE + part for part in range(_STEPS_AT_ONCE)):
                prefetch()
                columns = [place + (step + 1) * STEP_BYTES for place in places]
                _step(e, sums, [a_row + step * 4 for a_row in a_rows], columns)

        def finish(kind: int) -> None:
            for row, (a_row, totals) in enumerate(zip(a_rows, sums, strict=True)):
                scale = e.broadcast(e.load(a_row + -ROW_HEADER_BYTES, F32))
                if kind == BLEND:
                    old, new = (e.broadcast(e.load(factors + 8 * row + offset, F32)) for offset in (0, 4))
                for column, (total, column_scales) in enumerate(zip(totals, places, strict=True)):
                    place = out + first_panel * (4 * FIXED_WIDTH) + out_stride * row + column * e.vector_bytes
                    product = total.value.converted(e.floats) * e.load(column_scales)
                    if kind == OVERWRITE:
                        e.store(place, product * scale)
                    elif kind == BLEND:
                        e.store(place, e.fma(product * scale, new, e.load(place) * old))
                    else:
                        e.store(place, e.fma(product, scale, e.load(place)))

        kind = mode.masked_fill(block.compare(">", 0), RESUME)
        with e.builder.if_else(kind.compare("==", RESUME).raw) as (resuming, otherwise):
            with resuming:
                finish(RESUME)
            with otherwise, e.builder.if_else(kind.compare("==", BLEND).raw) as (blending, overwriting):
                with blending:
                    finish(BLEND)
                with overwriting:
                    finish(OVERWRITE)

    at_once = 4 if e.isa.registers == 32 else max(1, 8 // (rows * vectors))
    for first_panel, count in panel_groups(e, panels, at_once):
        for block in e.loop(blocks):
            multiply(first_panel, count, block)


def _step(e: Emitter, sums: list[list[Variable]], a_words: list[Value], places: list[Value]) -> None:
    at_once = e.isa.registers // 8
    for first in range(0, len(places), at_once):
        columns = [e.load(place, e.words) for place in places[first : first + at_once]]
        for a_word, totals in zip(a_words, sums, strict=True):
            add_pair_products(e, totals[first : first + at_once], columns, e.broadcast(e.load(a_word, I32)))
