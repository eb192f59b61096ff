"""One tile of a product with a stack of matrices, in whichever form suits the weights and the batch.

The narrow form has the weights on the left, so that even one token fills the matrix instruction. The wide form has
them on the right, 256 rows to an instruction, which takes less of the shared memory's bandwidth, and fetches them with
TMA (the Tensor Memory Accelerator). Both sum in the same order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from farspan.kernels.formats.matrix import Weight
from farspan.kernels.interface import PackedExperts
from farspan.kernels.specs import Activation
from farspan.kernels.triton.gemm.dequantize import weight_arguments
from farspan.kernels.triton.gemm.quantized import quantize_activations, quantized_product_tile
from farspan.kernels.triton.gemm.tile import activate, load_tile, product_tile
from farspan.kernels.triton.runtime import methods
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.tiles import Tile

Biases = tuple[Tensor | None, Tensor | None]
"""The float32 biases of a stack's rows, [matrices, out], and of its up rows if it is gated."""

NO_BIASES: Biases = None, None


def expert_biases(experts: PackedExperts) -> tuple[Biases, Biases]:
    """Those of gate and up, and those of down."""
    if biases := experts.biases:
        return (biases.gate.contiguous(), biases.up.contiguous()), (biases.down.contiguous(), None)
    return NO_BIASES, NO_BIASES


def product_arguments(
    chip: Chip, tile: Tile, x: Tensor, weights: Weight, activation: Activation | None, biases: Biases
) -> dict[str, Any]:
    """What a kernel passes on to `product`, and its launch options. A gated matrix is gate rows, then up rows."""
    matrices, gate = 1, None
    if activation is not None:
        limit = min(float(activation.limit), torch.finfo().max)
        matrices, gate = 2, (float(activation.alpha), limit, float(activation.up_offset), float(activation.cubic))
    out_features, in_features = weights.shape[-2] // matrices, weights.shape[-1]
    arguments = {
        "x": x,
        "x_scales": None,
        "biases": biases[0],
        "up_biases": biases[1],
        "SPAN": 0,
        **weight_arguments(weights),
    }
    if isinstance(weights, Tensor):
        if tile.wide:
            stack = weights.view(-1, out_features, in_features)
            arguments["weights"] = TensorDescriptor.from_tensor(stack, [matrices, tile.columns, tile.depth])
    elif methods.is_block_scaled(chip, x.dtype, weights.format):
        arguments["x"], arguments["x_scales"] = quantize_activations(x)
    else:
        arguments["SPAN"] = methods.partial_sum_inputs(x.dtype, weights.format)
    sizes = {"N": out_features, "K": in_features, "ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    return {**arguments, **sizes, "GATE": gate, "WIDE": tile.wide, **tile.options(chip)}


@triton.jit
def _wide_tile(
    x_rows: tl.tensor,
    weights: tl.tensor,
    expert: tl.tensor,
    first_column: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    MATRICES: tl.constexpr = 1 if GATE is None else 2
    ROWS: tl.constexpr = x_rows.shape[0]
    channel = tl.arange(0, DEPTH)[None, :]
    total = tl.zeros((ROWS, MATRICES * COLUMNS), tl.float32)
    for first in range(0, K, DEPTH):
        x = load_tile(x_rows[:, None] + first + channel, channel < K - first, K % DEPTH == 0)
        rows = weights.load([expert * MATRICES, first_column, first]).reshape(MATRICES * COLUMNS, DEPTH)
        total = tl.dot(x, rows.T, total)
    if GATE is None:
        up = total
    else:
        total, up = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
    return total.T, up.T


@triton.jit
def product(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    row: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    biases: tl.tensor | None,
    up_biases: tl.tensor | None,
    expert: tl.tensor,
    first_column: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATE: tl.constexpr,
    WIDE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """[COLUMNS, tokens] of one expert's output for rows `row` (int64) of `x`."""
    EXPERT_ROWS: tl.constexpr = N if GATE is None else 2 * N
    column, first_row = first_column + tl.arange(0, COLUMNS), tl.cast(expert, tl.int64) * EXPERT_ROWS
    if WIDE:
        total, up = _wide_tile(x + row * K, weights, expert, first_column, K, COLUMNS, DEPTH, GATE)
    elif CODE is None:
        total, up = product_tile(x + row * K, weights + first_row * K, column, K, N, K, DEPTH, GATE)
    else:
        if N // COLUMNS * COLUMNS != N:
            column = tl.minimum(column, N - 1)
        total, up = quantized_product_tile(
            x, x_scales, row, weights, scales, zeros, row_scales, first_row + column,
            N, K, DEPTH, GATE, CODE, GROUP, SPAN,
        )  # fmt: skip
    if biases is not None:
        total += tl.load(biases + expert * N + column, column < N, 0.0)[:, None]
    if up_biases is not None:
        up += tl.load(up_biases + expert * N + column, column < N, 0.0)[:, None]
    if GATE is not None:
        total = activate(total, up, GATE)
    return total
