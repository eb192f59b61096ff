"""Batch-invariant matrix products, gated MLPs and embedding lookup on a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.formats.matrix import Weight, format_of
from farspan.kernels.specs import Activation, cdiv
from farspan.kernels.triton.gemm.dequantize import load_weights, weight_arguments
from farspan.kernels.triton.gemm.product import NO_BIASES, Biases, product, product_arguments
from farspan.kernels.triton.gemm.tile import product_tile, tile_coordinates
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.work import padded


@triton.jit(do_not_specialize=["num_tokens"])
def _linear_kernel(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    weights: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    biases: tl.tensor | None,
    up_biases: tl.tensor | None,
    out: tl.tensor,
    num_tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PART: tl.constexpr,
    GATE: tl.constexpr,
    WIDE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_tile, column_tile = tile_coordinates(tl.program_id(0), tl.cdiv(num_tokens, ROWS), tl.cdiv(N, COLUMNS))
    token = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.program_id(1)
    row = tl.minimum(token, num_tokens - 1)
    if PART == K:
        total = product(
            x, x_scales, row, weights, scales, zeros, row_scales, biases, up_biases, 0, column_tile * COLUMNS,
            N, K, COLUMNS, DEPTH, GATE, WIDE, CODE, GROUP, SPAN,
        )  # fmt: skip
    else:
        start, channels = part * PART, tl.minimum(PART, K - part * PART)
        total, _ = product_tile(x + row * K + start, weights + start, column, channels, N, K, DEPTH, GATE)
    target = out + (part * num_tokens + token)[None, :] * N + column[:, None]
    tl.store(target, total.to(out.dtype.element_ty), (token < num_tokens)[None, :] & (column < N)[:, None])


def _launch(
    chip: Chip,
    tile: tiles.Tile,
    x: Tensor,
    weight: Weight,
    out: Tensor,
    part: int,
    activation: Activation | None = None,
    biases: Biases = NO_BIASES,
) -> Tensor:
    (num_tokens, in_features), out_features = x.shape, out.shape[-1]
    grid = (cdiv(num_tokens, tile.rows) * cdiv(out_features, tile.columns), cdiv(in_features, part))
    arguments = product_arguments(chip, tile, x, weight, activation, biases)
    _linear_kernel[grid](out=out, num_tokens=num_tokens, PART=part, **arguments)
    return out


def linear(
    chip: Chip,
    x: Tensor,
    weight: Weight,
    biases: Biases,
    out_dtype: torch.dtype | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """`x @ weight.T` plus the biases. `weight` may be a stack of one matrix.

    With an `activation`, `weight` is gate rows then up rows, and the result is half as wide.
    """
    gated = activation is not None
    out_features = weight.shape[-2] // 2 if gated else weight.shape[-2]
    if not isinstance(weight, Tensor) or weight.dtype == x.dtype:
        tile = tiles.product_tile(chip, x.dtype, len(x), (1, out_features, x.shape[1]), gated, format_of(weight))
    else:
        tile = tiles.router_tile(chip, x.dtype, len(x))
    out = x.new_empty(len(x), out_features, dtype=out_dtype)
    return _launch(chip, tile, x, weight, out, x.shape[1], activation, biases)


def partial_products(chip: Chip, x: Tensor, weight: Tensor) -> Tensor:
    """Float32 [parts, tokens, out] that sum to `x @ weight.T`, for weights with too few rows to fill the chip.

    This is split-K. The splits depend on the weight alone, so the sum is still batch-invariant.
    """
    in_features = x.shape[1]
    part = min(512, in_features)
    out = x.new_empty(cdiv(in_features, part), len(x), len(weight), dtype=torch.float32)
    return _launch(chip, tiles.router_tile(chip, x.dtype, len(x)), x, weight, out, part)


@triton.jit(do_not_specialize=["num_tokens"])
def _embed_kernel(
    token_ids: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    out: tl.tensor,
    scale: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < num_tokens)[:, None] & (column < WIDTH)
    row = tl.load(token_ids + token, token < num_tokens, 0).to(tl.int64)
    if CODE is None:
        values = tl.load(weights + row[:, None] * WIDTH + column, inside).to(tl.float32)
    else:
        values = load_weights(weights, scales, zeros, row, tl.program_id(1), WIDTH, COLUMNS, CODE, GROUP, tl.float32)
    if row_scales is not None:
        values *= tl.load(row_scales + row)[:, None]
    tl.store(out + token[:, None] * WIDTH + column, values * scale, inside)


def embed(token_ids: Tensor, table: Weight, scale: float) -> Tensor:
    num_tokens, width = len(token_ids), table.shape[1]
    out = token_ids.new_empty(num_tokens, width, dtype=torch.float32)
    rows, columns = tiles.rows_per_program(out, 1), min(1024, padded(width))
    _embed_kernel[cdiv(num_tokens, rows), cdiv(width, columns)](
        token_ids, out=out, scale=float(scale), num_tokens=num_tokens, **weight_arguments(table),
        WIDTH=width, ROWS=rows, COLUMNS=columns, enable_fp_fusion=False,
    )  # fmt: skip
    return out
