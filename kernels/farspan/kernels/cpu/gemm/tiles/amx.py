"""The tiles for Intel AMX, which multiply BF16 rows by BF16 panels.

A panel is 16 columns wide, so 32 values along K fill one 1 KiB tile register. More than 16 rows take two panels at
once and fewer take four, so that four registers of sums are always in flight.
"""

import functools
from functools import partial

import torch
from llvmlite import ir

from farspan.kernels.cpu.gemm.description import (
    BFLOAT16_PAIRS,
    BLEND,
    PLAIN_LAYOUTS,
    RESUME,
    TILE_PARAMETERS,
    Gemm,
    panel_groups,
)
from farspan.kernels.cpu.gemm.fp8 import BLOCK
from farspan.kernels.cpu.gemm.pack_routines import pack_a_row, widen_panels
from farspan.kernels.cpu.runtime.amx import ROW_BYTES, TILE_BYTES, TILE_ROWS, tile_unit
from farspan.kernels.cpu.runtime.emitter import F32, I16, Emitter, Value
from farspan.kernels.cpu.runtime.isa import InstructionSet

_WIDTH = 16
_STEP_K = 32
_AHEAD = 2 * TILE_BYTES

# Registers 0 to 3 hold sums, the next two rows, and the last two panels.
_SUMS, _A, _B = 4, 4, 6


@functools.cache
def amx_gemm(isa: InstructionSet, dtype: torch.dtype, scaled: bool = False) -> Gemm:
    """The GEMM for BF16 panels, or for 8-bit ones, which are widened to BF16 first. `scaled` means MXFP8."""
    return Gemm(
        isa,
        dtype,
        _WIDTH,
        rows=BFLOAT16_PAIRS,
        panels=BFLOAT16_PAIRS,
        stored=PLAIN_LAYOUTS[dtype.itemsize],
        tiles=tuple(partial(_tile, halves=halves) for halves in (1, 2) for _ in range(TILE_ROWS)),
        pack_a=partial(pack_a_row, bfloat16=True),
        pack_b=None if dtype is torch.bfloat16 else partial(widen_panels, scaled=scaled),
        row_granule=TILE_ROWS,
        weights_per_scale=BLOCK if scaled else 0,
    )


def _tile(e: Emitter, halves: int) -> None:
    """The micro-kernel for rows that fill `halves` registers. The last is configured to the rows that are left.

    Values past K's last multiple of 32 are copied and padded with zeros, since the memory after them may hold NaN.
    """
    a, a_stride, rows, b, panel_stride, panels, k, out, out_stride, mode, factors, ahead, prefetch_stride = (
        e.parameters(*TILE_PARAMETERS)
    )
    unit, at_once = tile_unit(e), _SUMS // halves
    full, line = rows.like(TILE_ROWS), rows.like(ROW_BYTES)
    heights = [rows] if halves == 1 else [full, rows - TILE_ROWS]
    unit.configure([*(height for height in heights for _ in range(at_once)), heights[0], heights[-1], full, full])

    steps, tail = k / _STEP_K, k & (_STEP_K - 1)
    has_tail, ahead = tail.compare("!=", 0), ahead.masked_fill(ahead.compare("==", 0), _AHEAD)
    a_tail, b_tail, products = e.stack(halves * TILE_BYTES), e.stack(at_once * TILE_BYTES), e.stack(_SUMS * TILE_BYTES)
    with e.when(has_tail):
        _copy_row_tails(e, a_tail, a + steps * ROW_BYTES, a_stride, rows, tail)

    def add_products(a_start: Value, stride: Value, b_starts: list[Value]) -> None:
        for panel, start in enumerate(b_starts):
            unit.load(_B + panel % 2, start, line)
            for half in range(halves):
                if panel == 0:
                    unit.load(_A + half, a_start + stride * (half * TILE_ROWS), stride)
                unit.dot("bf16", half * at_once + panel, _A + half, _B + panel % 2)

    def multiply(first_panel: Value, count: int) -> None:
        starts = [b + (first_panel + panel) * panel_stride for panel in range(count)]
        corner = out + first_panel * ROW_BYTES
        places = {
            half * at_once + panel: corner + out_stride * (half * TILE_ROWS) + panel * ROW_BYTES
            for half in range(halves)
            for panel in range(count)
        }
        with e.builder.if_else(mode.compare("==", RESUME).raw) as (resuming, starting):
            with resuming:
                for tile, place in places.items():
                    unit.load(tile, place, out_stride)
            with starting:
                for tile in places:
                    unit.zero(tile)

        for step in e.loop(steps):
            cursor = ahead + step * TILE_ROWS * prefetch_stride
            for _ in range(TILE_ROWS):
                for start in starts:
                    e.prefetch(start + cursor)
                cursor = e.opaque(cursor + prefetch_stride)
            add_products(a + step * ROW_BYTES, a_stride, [start + step * TILE_BYTES for start in starts])
        with e.when(has_tail):
            copies = [b_tail + panel * TILE_BYTES for panel in range(count)]
            for copy, start in zip(copies, starts, strict=True):
                _copy_panel_tail(e, copy, start + steps * TILE_BYTES, tail)
            add_products(a_tail, line, copies)

        with e.builder.if_else(mode.compare("==", BLEND).raw) as (blending, storing):
            with storing:
                for tile, place in places.items():
                    unit.store(tile, place, out_stride)
            with blending:
                for tile in places:
                    half, panel = divmod(tile, at_once)
                    unit.store(tile, products + (panel * halves + half) * TILE_BYTES, line)
                for row in e.loop(rows):
                    old, new = (e.broadcast(e.load(factors + row * 8 + offset, F32)) for offset in (0, 4))
                    for panel in range(count):
                        place = corner + out_stride * row + panel * ROW_BYTES
                        product = e.load(products + row * ROW_BYTES + panel * halves * TILE_BYTES)
                        e.store(place, e.fma(product, new, e.load(place) * old))

    for first_panel, count in panel_groups(e, panels, at_once):
        multiply(first_panel, count)


def _copy_row_tails(e: Emitter, target: Value, source: Value, stride: Value, rows: Value, tail: Value) -> None:
    kind = ir.VectorType(I16, _STEP_K)
    k_indices = Value(e.builder, kind(list(range(_STEP_K))))
    past_end = k_indices.compare(">=", e.broadcast(tail.converted(I16), _STEP_K))
    for row in e.loop(rows):
        e.store(target + row * ROW_BYTES, e.load(source + row * stride, kind).masked_fill(past_end, 0))


def _copy_panel_tail(e: Emitter, target: Value, source: Value, tail: Value) -> None:
    for offset in range(0, TILE_BYTES, ROW_BYTES):
        e.store(target + offset, e.constant(0.0))
    pairs = tail >> 1
    for step in e.loop(pairs):
        e.store(target + step * ROW_BYTES, e.load(source + step * ROW_BYTES))
    with e.when((tail & 1).compare("==", 1)):
        e.store(target + pairs * ROW_BYTES, e.load(source + pairs * ROW_BYTES, e.words) & 0xFFFF)
