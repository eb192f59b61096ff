"""The tile of a matrix product that dense layers and experts share.

Weights are a stack of [N, K] matrices, gate and up taking turns in a gated one. A tile has two forms, which use the
same matrix instruction and sum in the same order. The narrow form has the weights on the left, so that even one token
fills the instruction. The wide form has them on the right, 256 rows to an instruction, which takes less of the shared
memory's bandwidth, and fetches them with the bulk copy engine.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from farspan.kernels.specs import Activation
from farspan.kernels.triton.chip import Chip
from farspan.kernels.triton.tiles import Tile


def tile_arguments(
    chip: Chip, tile: Tile, weights: Tensor, out_features: int, activation: Activation | None
) -> dict[str, Any]:
    """What a kernel passes on to `product_tile`, and its launch options."""
    in_features, gate = weights.shape[-1], None
    if activation is not None:
        gate = float(activation.alpha), min(float(activation.limit), torch.finfo().max), float(activation.up_offset)
    source = weights
    if tile.wide:
        stack = weights.view(-1, out_features, in_features)
        source = TensorDescriptor.from_tensor(stack, [2 if gate else 1, tile.columns, tile.depth])
    sizes = {"N": out_features, "K": in_features, "ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    return {"weights": source, "GATE": gate, "WIDE": tile.wide, **sizes, **tile.options(chip)}


@triton.jit
def _accumulate(weights: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    if weights.dtype == x.dtype:
        total = tl.dot(weights, x, total, input_precision="ieee")
    else:
        # A float32 weight is the sum of three 16-bit ones, which keeps its precision on the matrix units.
        for _ in tl.static_range(3):
            part = weights.to(x.dtype)
            total = tl.dot(part, x, total)
            weights -= part.to(tl.float32)
    return total


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, 0.0)


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """GATE is (alpha, limit, up_offset)."""
    gate = tl.where(gate > GATE[1], GATE[1], gate)  # unlike minimum, this lets NaN through
    up = tl.where(up > GATE[1], GATE[1], tl.where(up < -GATE[1], -GATE[1], up))
    return gate * tl.sigmoid(GATE[0] * gate) * (up + GATE[2])


@triton.jit
def product_tile(
    x_rows: tl.tensor,
    weights: tl.tensor,
    expert: tl.tensor,
    first_column: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATE: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """[tokens, COLUMNS] of one expert's output for the rows at `x_rows`, from input channels `start` to `end`."""
    EVEN: tl.constexpr = K % DEPTH == 0
    MATRICES: tl.constexpr = 1 if GATE is None else 2
    ROWS: tl.constexpr = x_rows.shape[0]
    channel = tl.arange(0, DEPTH)
    if WIDE:
        total = tl.zeros((ROWS, MATRICES * COLUMNS), tl.float32)
        for first in range(start, end, DEPTH):
            x = _load(x_rows[:, None] + first + channel[None, :], channel[None, :] < end - first, EVEN)
            rows = weights.load([expert * MATRICES, first_column, first]).reshape(MATRICES * COLUMNS, DEPTH)
            total = tl.dot(x, rows.T, total)
        if GATE is not None:
            gate, up = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
            total = _activate(gate, up, GATE)
    else:
        column = tl.minimum(first_column + tl.arange(0, COLUMNS), N - 1).to(tl.int64)
        pointers = weights + (column + expert * (MATRICES * N))[:, None] * K + channel[None, :]
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        up = tl.zeros_like(total)
        for first in range(start, end, DEPTH):
            inside = channel < end - first
            x = _load(x_rows[None, :] + first + channel[:, None], inside[:, None], EVEN)
            total = _accumulate(_load(pointers + first, inside[None, :], EVEN), x, total)
            if GATE is not None:
                up = _accumulate(_load(pointers + first + N * K, inside[None, :], EVEN), x, up)
        if GATE is not None:
            total = _activate(total, up, GATE)
        total = total.T
    return total


@triton.jit
def tile_coordinates(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Walk bands of 16 row tiles column by column, so that programs running together share their inputs in L2."""
    band = index // (16 * column_tiles)
    height = tl.minimum(row_tiles - band * 16, 16)
    index -= band * 16 * column_tiles
    return band * 16 + index % height, index // height
