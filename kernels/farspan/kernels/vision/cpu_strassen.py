"""A biased product of many rows in 49/64 of the multiplications: two levels of Strassen's scheme, in float32.

The sums of weights are made from the packed panels as they are needed, so nothing more is stored. A row's rounding
depends on the other rows of its group, which is why the decoder, whose rows are unrelated, cannot use this.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.cpu.isa import InstructionSet
from farspan.kernels.cpu.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.memory import address, new_result
from farspan.kernels.cpu.native import ceil_div, float32s, invoke, native
from farspan.kernels.cpu.pool import out_of_room, parallel, reserve, thread_count
from farspan.kernels.interface import PackedLinear
from farspan.kernels.linear.cpu_packing import FIXED
from farspan.kernels.vision.cpu_activation import finish_address
from farspan.kernels.vision.cpu_strassen_routines import PARTS, PRODUCTS, TERMS_BYTES, TILE_ROWS, Scheme, load_scheme
from farspan.kernels.vision.interface import Affine, Gelu

MIN_ROWS = 192  # with fewer, summing the weights costs what the scheme saves
GROUP_ROWS = PARTS * TILE_ROWS  # one tile of each block
ROUND_GROUPS = 1152 // GROUP_ROWS  # at most; staged, they stay in the level 3 cache
ROUND_DEPTH = 768  # at most; a panel of sums stays in the level 1 cache
_DEPTH_UNIT = PARTS * 16  # whole vectors in each block, for every instruction set
_TASKS_PER_THREAD = 3


class _Affine(NamedTuple):
    scheme: Scheme
    add: int  # the routine that finishes a row before its last round
    activate: int
    width: int  # of a panel
    x: int
    rows: int
    depth: int
    weights: int
    weight_bytes: int
    columns: int
    bias: int
    out: int


class _Round(NamedTuple):
    first_row: int
    rows: int
    first_depth: int
    depth: int
    staged: int  # [product][group] tiles
    scratch: int


def suits(isa: InstructionSet, rows: int, weight: PackedLinear) -> bool:
    """An instruction that multiplies 16-bit pairs saves more than the scheme, which cannot use it."""
    has_pairs = weight.data.dtype is FIXED or (isa.bf16_dot is not None and weight.data.dtype is torch.bfloat16)
    is_even = weight.in_features % _DEPTH_UNIT == weight.out_features % (PARTS * isa.panel_width) == 0
    return rows >= MIN_ROWS and is_even and not has_pairs


def affine(threads: ThreadPool, isa: InstructionSet, x: Tensor, layer: Affine, gelu: Gelu | None) -> Tensor:
    panels, rows, depth, columns = layer.weight.data, len(x), layer.weight.in_features, layer.weight.out_features
    width, per_word, out = isa.panel_width, 4 // panels.itemsize, new_result(rows, columns)
    arguments = _Affine(
        scheme=load_scheme(isa, panels.dtype is torch.bfloat16),
        add=finish_address(isa, None),
        activate=finish_address(isa, gelu),
        width=width,
        x=address(x, (rows, depth)),
        rows=rows,
        depth=depth,
        weights=address(panels, (columns // width, depth // per_word, width, per_word), panels.dtype),
        weight_bytes=panels.itemsize,
        columns=columns,
        bias=address(layer.bias, (columns,)),
        out=out.data_ptr(),
    )
    _affine(threads, arguments)
    return out


@Kernel
def _affine(context: int, a: _Affine) -> int:
    staged = reserve(context, PRODUCTS * ROUND_GROUPS * TILE_ROWS * ROUND_DEPTH // PARTS * 4)
    scratch = reserve(context, thread_count(context) * _scratch_bytes(a))
    if out_of_room(context):
        return 0
    groups, units, chunks = ceil_div(a.rows, GROUP_ROWS), a.depth // _DEPTH_UNIT, a.columns // (PARTS * a.width)
    row_rounds, depth_rounds = ceil_div(groups, ROUND_GROUPS), ceil_div(a.depth, ROUND_DEPTH)
    for row_round in range(row_rounds):
        first_group, count = _share(groups, row_round, row_rounds)
        first_row, splits = first_group * GROUP_ROWS, ceil_div(_TASKS_PER_THREAD * thread_count(context), chunks)
        rows, splits = min(count * GROUP_ROWS, a.rows - first_row), min(splits, count)
        for depth_round in range(depth_rounds):
            first_unit, deep = _share(units, depth_round, depth_rounds)
            part = _Round(first_row, rows, first_unit * _DEPTH_UNIT, deep * _DEPTH_UNIT, staged, scratch)
            parallel(context, _stage_task, count, (a, part))
            parallel(context, _product_task, chunks * splits, (a, part, splits))
    return 0


@native
def _share(total: int, index: int, shares: int) -> tuple[int, int]:
    """The start and size of one of `shares` nearly equal parts."""
    first = total * index // shares
    return first, total * (index + 1) // shares - first


@native
def _scratch_bytes(a: _Affine) -> int:
    """A thread's panel and sums, or its last group of rows."""
    return 4 * max(a.width * (ROUND_DEPTH // PARTS + ROUND_GROUPS * GROUP_ROWS * PARTS), GROUP_ROWS * ROUND_DEPTH)


@native
def _staged_tile(part: _Round, product: int, group: int) -> int:
    return part.staged + (product * ceil_div(part.rows, GROUP_ROWS) + group) * TILE_ROWS * part.depth // PARTS * 4


@native
def _stage_task(group: int, thread: int, a: _Affine, part: _Round) -> None:
    """One group's sums of rows, for every product. A short group is first filled up with zeros."""
    source, stride = a.x + ((part.first_row + group * GROUP_ROWS) * a.depth + part.first_depth) * 4, a.depth * 4
    rows = part.rows - group * GROUP_ROWS
    if rows < GROUP_ROWS:
        filled = part.scratch + thread * _scratch_bytes(a)
        for row in range(GROUP_ROWS):
            for i in range(part.depth):
                float32s(filled)[row * part.depth + i] = float32s(source + row * stride)[i] if row < rows else 0.0
        source, stride = filled, part.depth * 4
    for product in range(PRODUCTS):
        terms = a.scheme.terms + 3 * product * TERMS_BYTES
        tile, following = _staged_tile(part, product, group), _staged_tile(part, product + 1, group)
        invoke(a.scheme.sum_rows, (tile, source, stride, part.depth // PARTS, terms, following))


@native
def _product_task(task: int, thread: int, a: _Affine, part: _Round, splits: int) -> None:
    """A run of groups times `PARTS` panels. Groups are independent, so the split has no say in the result."""
    first_group, groups = _share(ceil_div(part.rows, GROUP_ROWS), task % splits, splits)
    first_column, depth, row_bytes = task // splits * PARTS * a.width, part.depth // PARTS, 4 * a.width
    weights = a.weights + (first_column * a.depth + part.first_depth * a.width) * a.weight_bytes
    panel = part.scratch + thread * _scratch_bytes(a)
    sums, block_bytes = panel + depth * row_bytes, groups * TILE_ROWS * row_bytes
    for i in range(PARTS * PARTS * block_bytes // 4):
        float32s(sums)[i] = 0.0
    for product in range(PRODUCTS):
        terms, staged = a.scheme.terms + (3 * product + 1) * TERMS_BYTES, _staged_tile(part, product, first_group)
        invoke(a.scheme.sum_weights, (panel, weights, a.depth * a.width * a.weight_bytes, depth, terms))
        invoke(a.scheme.multiply, (staged, groups, panel, depth, sums, block_bytes, terms + TERMS_BYTES))

    finish, stride = a.activate if part.first_depth + part.depth == a.depth else a.add, 4 * a.columns
    corner = a.out + (part.first_row + first_group * GROUP_ROWS) * stride + 4 * first_column
    for row in range(min(groups * GROUP_ROWS, part.rows - first_group * GROUP_ROWS)):
        block_row, place = row % GROUP_ROWS // TILE_ROWS, row // GROUP_ROWS * TILE_ROWS + row % TILE_ROWS
        source, target = sums + block_row * PARTS * block_bytes + place * row_bytes, corner + row * stride
        addend = target if part.first_depth else a.bias + 4 * first_column
        invoke(finish, (target, source, addend, PARTS * a.width, block_bytes, target + 8 * stride))
