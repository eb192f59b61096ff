"""The tiles that keep their sums in vector registers, and add to them with FMA or with `vdpbf16ps`.

Panels hold float32, BF16 or fp8 values, which are widened in registers. Each output is one chain of multiply-adds in
order along K.
"""

import functools
from dataclasses import dataclass
from functools import partial

import torch

from farspan.kernels.cpu.gemm import fp8
from farspan.kernels.cpu.gemm.description import (
    BFLOAT16_PAIRS,
    BLEND,
    CACHE_LINE,
    FLOAT32,
    PLAIN_LAYOUTS,
    RESUME,
    TILE_PARAMETERS,
    Gemm,
    panel_groups,
)
from farspan.kernels.cpu.gemm.pack_routines import pack_a_row
from farspan.kernels.cpu.runtime.emitter import F32, I32, Emitter, Value, Variable
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.specs import cdiv

TILE_ROWS = 6
NEAR_AHEAD = 1024  # bytes


@dataclass(frozen=True, slots=True)
class _Format:
    isa: InstructionSet
    value_bytes: int  # in the panels: 4 for float32, 2 for BF16, 1 for fp8
    width: int

    @property
    def step_k(self) -> int:
        return 1 if self.value_bytes == 4 else 2

    @property
    def step_bytes(self) -> int:
        return self.step_k * self.value_bytes * self.width

    @property
    def bfloat16_rows(self) -> bool:
        """Whether the left operand is BF16 too."""
        return self.value_bytes == 2 and self.isa.bf16_product == "bf16-dot"

    def panels_at_once(self, rows: int) -> int:
        """The panels per pass. Short tiles take several, to have enough independent sums to hide FMA latency."""
        return max(1, (4 if self.value_bytes == 1 else 8) // (rows * self.width // self.isa.lanes))


@functools.cache
def fma_gemm(isa: InstructionSet, dtype: torch.dtype, width: int) -> Gemm:
    form, panels = _Format(isa, dtype.itemsize, width), PLAIN_LAYOUTS[dtype.itemsize]
    return Gemm(
        isa,
        dtype,
        width,
        rows=BFLOAT16_PAIRS if form.bfloat16_rows else FLOAT32,
        panels=panels,
        stored=panels,
        tiles=tuple(partial(_tile, form=form, rows=rows) for rows in range(1, TILE_ROWS + 1)),
        pack_a=partial(pack_a_row, bfloat16=form.bfloat16_rows),
    )


def _tile(e: Emitter, form: _Format, rows: int) -> None:
    a, a_stride, _, b, panel_stride, panels, k, out, out_stride, mode, factors, ahead, prefetch_stride = e.parameters(
        *TILE_PARAMETERS
    )
    a_rows = [e.opaque(a + a_stride * row) for row in range(rows)]
    vectors, lines = form.width // e.isa.lanes, cdiv(form.step_bytes, CACHE_LINE)  # in a step of one panel
    steps, ahead = k / form.step_k, ahead.masked_fill(ahead.compare("==", 0), NEAR_AHEAD)
    if form.value_bytes == 1 and form.step_bytes < CACHE_LINE:
        prefetch_stride = prefetch_stride / (CACHE_LINE // form.step_bytes)

    def multiply(first_panel: Value, count: int) -> None:
        starts = [b + (first_panel + panel) * panel_stride for panel in range(count)]
        corner = out + first_panel * (4 * form.width)
        sums = [[Variable(e.constant(0.0)) for _ in range(count * vectors)] for _ in range(rows)]

        def outputs() -> list[tuple[int, Variable, Value]]:
            return [
                (row, total, corner + out_stride * row + column * e.vector_bytes)
                for row in range(rows)
                for column, total in enumerate(sums[row])
            ]

        def advance(step: Value, half: bool) -> None:
            _step(e, form, sums, a_rows, [start + step * form.step_bytes for start in starts], step, half)

        with e.when(mode.compare("==", RESUME)):
            for _, total, place in outputs():
                total.value = e.load(place) * 2.0**-fp8.WIDENED_SHIFT if form.value_bytes == 1 else e.load(place)
        for step in e.loop(steps):
            offset = e.opaque(ahead + step * (prefetch_stride * lines))
            for start in starts:
                for line in range(lines):
                    e.prefetch(start + offset + line * CACHE_LINE)
            advance(step, half=False)
        if form.step_k == 2:
            with e.when((k & 1).compare("==", 1)):
                advance(k >> 1, half=True)
        if form.value_bytes == 1:
            for row_sums in sums:
                for total in row_sums:
                    total.value *= 2.0**fp8.WIDENED_SHIFT
        with e.when(mode.compare("==", BLEND)):
            for row, total, place in outputs():
                old, new = (e.broadcast(e.load(factors + 8 * row + offset, F32)) for offset in (0, 4))
                total.value = e.fma(total.value, new, e.load(place) * old)
        for _, total, place in outputs():
            e.store(place, total.value)

    for first_panel, count in panel_groups(e, panels, form.panels_at_once(rows)):
        multiply(first_panel, count)


def _step(
    e: Emitter,
    form: _Format,
    sums: list[list[Variable]],
    a_rows: list[Value],
    starts: list[Value],
    step: Value,
    half: bool,
) -> None:
    """Add one word of each column to the sums. With `half`, the word's second value may be anything and is ignored."""
    places = [start + offset for start in starts for offset in range(0, form.step_bytes, e.vector_bytes)]
    if form.bfloat16_rows:
        mask = 0xFFFF if half else -1
        columns = [e.load(place, e.words) & mask for place in places]
        for a_row, totals in zip(a_rows, sums, strict=True):
            pair = e.broadcast(e.load(a_row + step * 4, I32) & mask)
            for total, column in zip(totals, columns, strict=True):
                total.value = e.dot_pairs(total.value, column, pair)
        return

    def add(columns: list[Value], offset: Value) -> None:
        for a_row, totals in zip(a_rows, sums, strict=True):
            factor = e.broadcast(e.load(a_row + offset, F32))
            for total, column in zip(totals, columns, strict=True):
                total.value = e.fma(column, factor, total.value)

    def widened(second: bool) -> list[Value]:
        if form.value_bytes == 1:
            return [vector for start in starts for vector in fp8.widen(e, start, form.width, second)]
        return [(e.high_halves if second else e.low_halves)(e.load(place, e.words)) for place in places]

    if form.value_bytes == 4:
        add([e.load(place) for place in places], step * 4)
        return
    add(widened(second=False), step * 8)
    if not half:
        e.fence()  # keeps the words from staying in registers, of which there are none to spare
        add(widened(second=True), step * 8 + 4)
