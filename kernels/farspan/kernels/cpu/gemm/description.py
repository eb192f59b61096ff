"""What describes one way to multiply matrices: the layouts of its operands, its micro-kernels and its staging.

Weights are packed into *panels* of `width` columns, as [step][column] words, where a word holds the values of one or
two consecutive depths. Rows of activations are *staged*: converted to the type that the micro-kernel reads. A
micro-kernel, or *tile*, multiplies a few staged rows by a run of panels. Each output is summed in one order, whatever
the tile's height.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from farspan.kernels.cpu.runtime.emitter import F64, I64, POINTER, Emitter, Routine, Value
from farspan.kernels.cpu.runtime.intrinsics import cdiv, native_or_python
from farspan.kernels.cpu.runtime.isa import InstructionSet

CACHE_LINE = 64

# What a tile does with the output that is already there.
OVERWRITE = 0
RESUME = 1  # continue its sums
BLEND = 2  # out = out * factors[row, 0] + product * factors[row, 1]

TILE_PARAMETERS = (POINTER, I64, I64, POINTER, I64, I64, I64, POINTER, I64, I64, POINTER, I64, I64)
"""`a, a_stride, rows, b, panel_stride, panels, depth, out, out_stride, mode, factors, ahead, pace`.

Strides are in bytes. `factors` are those of `BLEND`, or the scales of MXFP8 panels. As a tile reads a panel's nth cache
line, it prefetches `ahead + n * pace` bytes past the panel's start, so each panel is a stream of its own from memory.
"""

JUST_AHEAD = (0, CACHE_LINE)
"""The `ahead` and `pace` with which a tile prefetches its own panels, at the distance that suits it."""

STAGE_ROW_PARAMETERS = (POINTER, POINTER, I64, F64)
"""`target, source, depth, scale`: stage float32 values times `scale`. It may write to the end of a cache line."""

STAGE_PANELS_PARAMETERS = (POINTER, I64, POINTER, I64, I64, I64, POINTER, POINTER)
"""`target, target_stride, source, source_stride, panels, depth, scales, following`: convert stored panels.

`following` is memory as large as the source that is worth prefetching.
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
    """How the values of one row or one column lie along the depth."""

    value_bytes: int
    depth_multiple: int = 1  # the depth is padded to it
    block_depth: int = 1  # values that share a header, such as a scale
    header_bytes: int = 0


@native_or_python
def layout_bytes(layout: Layout, depth: int) -> int:
    padded = cdiv(depth, layout.depth_multiple) * layout.depth_multiple
    return cdiv(depth, layout.block_depth) * layout.header_bytes + padded * layout.value_bytes


FLOAT32, BFLOAT16_PAIRS, FP8_PAIRS = Layout(4), Layout(2, 2), Layout(1, 2)
PLAIN_LAYOUTS = {4: FLOAT32, 2: BFLOAT16_PAIRS, 1: FP8_PAIRS}  # by the bytes of a value


@dataclass(frozen=True, slots=True, eq=False)
class Gemm:
    """A matrix product for one instruction set and one format of weights or pages. Nothing is compiled yet."""

    isa: InstructionSet
    dtype: torch.dtype  # of the stored panels
    width: int  # columns in a panel
    rows: Layout  # as tiles read them
    panels: Layout  # likewise
    stored: Layout  # panels as they lie in memory; `stage_panels` converts them if tiles cannot read that
    tiles: tuple[Routine, ...]  # for 1, 2, ... rows
    stage_row: Routine
    stage_panels: Routine | None = None
    pack_panels: Routine | None = None  # converts BF16 panels at load, with the parameters of `stage_panels`
    row_granule: int = 1  # a tile takes as long for any number of rows up to a multiple of it
    weights_per_scale: int = 0  # if scales lie apart from the panels

    @property
    def tile_rows(self) -> int:
        return len(self.tiles)

    def panel_count(self, columns: int) -> int:
        return cdiv(columns, self.width)

    def matrix_bytes(self, columns: int, depth: int) -> int:
        """Of packed weights, with their padding and scales."""
        size = self.panel_count(columns) * self.width * layout_bytes(self.stored, depth)
        return size + (size // self.weights_per_scale if self.weights_per_scale else 0)
