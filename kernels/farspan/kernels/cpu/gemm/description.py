"""The description of a GEMM: its operands' layouts, its micro-kernels and its packing routines.

In `C = A @ B`, A is rows of activations, B is weights or a KV page, and `k` is the reduction dimension. B is stored in
*panels* of `width` columns, as [step][column] words, where a word holds one or two values that are consecutive along K.
`pack_a` converts rows of A to the type that the micro-kernel reads. A micro-kernel, or *tile*, multiplies a few packed
rows by a run of panels. Each output is summed in the same order, whatever the tile's height.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from farspan.kernels.cpu.runtime.emitter import F64, I64, POINTER, Emitter, Routine, Value
from farspan.kernels.cpu.runtime.intrinsics import cdiv, native_or_python
from farspan.kernels.cpu.runtime.isa import InstructionSet

CACHE_LINE = 64
CHUNK_K = 1024  # the inputs of the weights that are converted, or kept in cache, at a time

# What a tile does with the output that is already there.
OVERWRITE = 0
RESUME = 1  # continue its sums
BLEND = 2  # out = out * factors[row, 0] + product * factors[row, 1]

TILE_PARAMETERS = (POINTER, I64, I64, POINTER, I64, I64, I64, POINTER, I64, I64, POINTER, I64, I64)
"""`a, a_stride, rows, b, panel_stride, panels, k, out, out_stride, mode, factors, ahead, prefetch_stride`.

Strides are in bytes. `factors` are those of `BLEND`, or the scales that are stored separately from the panels. As a
tile reads a panel's nth cache line, it prefetches `ahead + n * prefetch_stride` bytes past the panel's start, so each
panel is its own memory stream. A tile that reads decoded quantized panels prefetches stored ones, as a single stream.
"""

JUST_AHEAD = (0, CACHE_LINE)
"""The `ahead` and `prefetch_stride` with which a tile prefetches its own panels, at the distance that suits it."""

PACK_A_PARAMETERS = (POINTER, POINTER, I64, F64)
"""`target, source, k, scale`: pack float32 values times `scale`. It may write to the end of a cache line."""

PACK_B_PARAMETERS = (POINTER, I64, POINTER, I64, I64, I64, POINTER, POINTER)
"""`target, target_stride, source, source_stride, panels, k, scales, prefetch_ptr`: convert stored panels.

`prefetch_ptr` points to memory to prefetch, as large as the source.
"""


def panel_groups(e: Emitter, panels: Value, at_once: int) -> Iterator[tuple[Value, int]]:
    """A tile's loop over (first panel, panel count): `at_once` panels at a time, and then the rest one by one."""
    groups = panels / at_once
    for group in e.loop(groups):
        yield group * at_once, at_once
    if at_once > 1:
        for panel in e.loop(panels - groups * at_once):
            yield groups * at_once + panel, 1


class Layout(NamedTuple):
    """The memory layout of one row or one column along K."""

    value_bytes: int
    k_multiple: int = 1  # K is padded to a multiple of it
    block_k: int = 1  # values that share a header, such as a scale
    header_bytes: int = 0


@native_or_python
def layout_bytes(layout: Layout, k: int) -> int:
    padded = cdiv(k, layout.k_multiple) * layout.k_multiple
    return cdiv(k, layout.block_k) * layout.header_bytes + padded * layout.value_bytes


FLOAT32, BFLOAT16_PAIRS, FP8_PAIRS = Layout(4), Layout(2, 2), Layout(1, 2)
PLAIN_LAYOUTS = {4: FLOAT32, 2: BFLOAT16_PAIRS, 1: FP8_PAIRS}  # by the bytes of a value


@dataclass(frozen=True, slots=True, eq=False)
class Gemm:
    """A GEMM for one instruction set and one format of weights or pages. Creating one compiles nothing."""

    isa: InstructionSet
    dtype: torch.dtype  # of the stored panels
    width: int  # columns in a panel
    rows: Layout  # as tiles read them
    panels: Layout  # likewise
    stored: Layout  # panels in memory; `pack_b` converts them if tiles cannot read that
    tiles: tuple[Routine | None, ...]  # for 1, 2, ... rows; None for a height that is never needed
    pack_a: Routine
    pack_b: Routine | None = None
    prepack_b: Routine | None = None  # converts BF16 panels at load, with the parameters of `pack_b`
    row_granule: int = 1  # a tile takes as long for any number of rows up to a multiple of it
    weights_per_scale: int = 0  # or 0, unless scales are stored separately from the panels
    has_column_scales: bool = False  # a float32 for each column, stored separately
    for_many_rows: "Gemm | None" = None  # gives the same bits from the same operands, but decodes each panel only once
    many_rows: int = 0  # from which that is faster

    @property
    def tile_rows(self) -> int:
        return len(self.tiles)

    def panel_count(self, columns: int) -> int:
        return cdiv(columns, self.width)

    def matrix_bytes(self, columns: int, k: int) -> int:
        """The size of a packed weight matrix, with its padding and scales."""
        size = self.panel_count(columns) * self.width * layout_bytes(self.stored, k)
        if self.has_column_scales:
            return size + 4 * self.panel_count(columns) * self.width
        return size + (size // self.weights_per_scale if self.weights_per_scale else 0)
