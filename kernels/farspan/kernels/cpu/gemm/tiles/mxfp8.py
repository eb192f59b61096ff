"""The register tile for MXFP8 weights.

Codes are stored in panels as [step][column] pairs along K, and a panel's scales as [block][column]. Each block of an
output is one chain of multiply-adds on the unscaled codes. It is then scaled and added to the blocks before it.
"""

import functools
from functools import partial
from typing import Literal

from llvmlite import ir

from farspan.kernels.cpu.gemm import fp8
from farspan.kernels.cpu.gemm.description import (
    CACHE_LINE,
    FLOAT32,
    FP8_PAIRS,
    RESUME,
    TILE_PARAMETERS,
    Gemm,
    panel_groups,
)
from farspan.kernels.cpu.gemm.fp8 import BLOCK
from farspan.kernels.cpu.gemm.pack_routines import pack_a_row
from farspan.kernels.cpu.gemm.tiles.fma import TILE_ROWS
from farspan.kernels.cpu.runtime.emitter import F32, I8, I16, Emitter, Value, Variable
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.specs import FP8

_ROW_SHIFT = 62  # rows are packed times 2 ** 62, so that their products with shifted codes are not subnormal
_SCALE_OFFSET = fp8.SHIFTED_SHIFT - _ROW_SHIFT
MAX_FAST_PATH_SCALE = 254 - _SCALE_OFFSET

_STEP_K = 4
_AHEAD = 2048  # bytes

Decoding = Literal["shifted", "widened", "safe"]
"""How codes become floats. Only "safe", a slower "widened", takes NaN and scales above `MAX_FAST_PATH_SCALE`."""


@functools.cache
def mxfp8_gemm(isa: InstructionSet, decoding: Decoding) -> Gemm:
    return Gemm(
        isa,
        FP8,
        isa.panel_width,
        rows=FLOAT32,
        panels=FP8_PAIRS,
        stored=FP8_PAIRS,
        tiles=tuple(partial(_tile, decoding=decoding, rows=rows) for rows in range(1, TILE_ROWS + 1)),
        pack_a=partial(pack_a_row, factor=2.0**_ROW_SHIFT if decoding == "shifted" else 1.0),
        weights_per_scale=BLOCK,
    )


def _tile(e: Emitter, decoding: Decoding, rows: int) -> None:
    """The micro-kernel for `rows` rows. It does not support `BLEND`."""
    a, a_stride, _, b, panel_stride, panels, k, out, out_stride, mode, scales, shared, prefetch_stride = e.parameters(
        *TILE_PARAMETERS
    )
    a_rows = [e.opaque(a + a_stride * row) for row in range(rows)]
    width, own_panels = e.isa.panel_width, shared.compare("==", 0)
    step_bytes, block_bytes = _STEP_K * width, BLOCK * width
    at_once = max(1, 4 // (rows * width // e.isa.lanes))
    memory = e.stack(rows * at_once * width * 4)  # the totals, for which there are no registers to spare

    def multiply(first_panel: Value, count: int) -> None:
        offsets = [(first_panel + panel) * panel_stride for panel in range(count)]
        pairs = [(row, column) for row in range(rows) for column in range(0, count * width, 2 * e.isa.lanes)]
        places = [out + first_panel * (4 * width) + out_stride * row + 4 * column for row, column in pairs]
        totals = [memory + index * e.vector_bytes for index in range(2 * len(pairs))]
        for total in totals:
            e.store(total, e.constant(0.0))
        with e.when(mode.compare("==", RESUME)):
            for place, total in zip(places, totals[::2], strict=True):
                _copy_pair(e, total, place, _even_then_odd(e) if decoding == "shifted" else None)

        for block in e.loop(k / BLOCK):
            # Past a panel's end, prefetching continues in the panel that the next pass reads in its place.
            ahead = block * block_bytes + _AHEAD
            ahead = ahead.masked_fill(ahead.compare(">=", k * width), ahead - k * width + panel_stride * count)
            cursor = (shared + block * (block_bytes // CACHE_LINE) * prefetch_stride).masked_fill(own_panels, ahead)
            cursors = [b + offset + cursor for offset in offsets]
            cursor_step = prefetch_stride * step_bytes / CACHE_LINE
            for offset in offsets:
                e.prefetch(scales + (offset + ahead) / BLOCK)

            sums = [[Variable(e.constant(0.0)) for _ in range(count * width // e.isa.lanes)] for _ in range(rows)]
            for step in e.loop(k.like(BLOCK // _STEP_K)):
                for cursor in cursors:
                    for line in range(0, step_bytes, CACHE_LINE):
                        e.prefetch(cursor + step * cursor_step + line)
                first = block * BLOCK + step * _STEP_K
                a_starts = [a_row + first * 4 for a_row in a_rows]
                _steps(e, decoding, sums, a_starts, [b + offset + first * width for offset in offsets])

            factors = [f for offset in offsets for f in _factors(e, decoding, scales + offset / BLOCK + block * width)]
            for index, total in enumerate(totals):
                row, column = divmod(index, len(factors))
                *firsts, factor = factors[column]
                product = functools.reduce(Value.__mul__, firsts, sums[row][column].value)
                e.store(total, e.fma(product, factor, e.load(total)))

        for place, total in zip(places, totals[::2], strict=True):
            _copy_pair(e, place, total, _interleaved(e) if decoding == "shifted" else None)

    for first_panel, count in panel_groups(e, panels, at_once):
        multiply(first_panel, count)


def _steps(
    e: Emitter, decoding: Decoding, sums: list[list[Variable]], a_rows: list[Value], starts: list[Value]
) -> None:
    width = e.isa.panel_width
    for k in range(_STEP_K):
        places, second = [start + k // 2 * 2 * width for start in starts], k % 2 == 1
        if decoding == "shifted":
            parts = range(0, 2 * width, e.vector_bytes)
            columns = [v for place in places for part in parts for v in fp8.shift_into_place(e, place + part, second)]
        else:
            columns = [vector for place in places for vector in fp8.widen(e, place, width, second, decoding == "safe")]
        for a_row, totals in zip(a_rows, sums, strict=True):
            factor = e.broadcast(e.load(a_row + 4 * k, F32))
            for total, column in zip(totals, columns, strict=True):
                total.value = e.fma(column, factor, total.value)
        if len(a_rows) > 4:
            e.fence()  # keeps the codes from staying in registers


def _factors(e: Emitter, decoding: Decoding, scales: Value) -> list[list[Value]]:
    """For each vector of a panel's columns, one or two powers of two that turn a block's sums into products."""

    def words(offset: int, kind: object) -> Value:
        return e.load(scales + offset, ir.VectorType(kind, e.isa.lanes)).widened(e.words)

    def power(exponent: Value) -> Value:
        return (exponent << 23).bits_as(e.floats)

    if decoding == "shifted":
        pairs = [words(offset, I16) for offset in range(0, e.isa.panel_width, 2 * e.isa.lanes)]
        return [[power(scale + _SCALE_OFFSET)] for pair in pairs for scale in (pair & 0xFF, pair >> 8)]
    vectors = [words(offset, I8) for offset in range(0, e.isa.panel_width, e.isa.lanes)]
    return [fp8.scale_factors(e, it) if decoding == "safe" else [power(it + fp8.WIDENED_SHIFT)] for it in vectors]


def _even_then_odd(e: Emitter) -> list[int]:
    return [*range(0, 2 * e.isa.lanes, 2), *range(1, 2 * e.isa.lanes, 2)]


def _interleaved(e: Emitter) -> list[int]:
    return [lane // 2 + lane % 2 * e.isa.lanes for lane in range(2 * e.isa.lanes)]


def _copy_pair(e: Emitter, target: Value, source: Value, order: list[int] | None) -> None:
    pair = e.load(source, ir.VectorType(F32, 2 * e.isa.lanes))
    e.store(target, pair if order is None else e.shuffle(pair, order))
