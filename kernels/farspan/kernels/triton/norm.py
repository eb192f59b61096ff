"""RMSNorms on a GPU. One pass sums the ranks' partial results, updates the residual and norms it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import cdiv
from farspan.kernels.triton.runtime.tiles import rows_per_program
from farspan.kernels.triton.runtime.work import padded


@triton.jit
def _fold(
    first: tl.tensor,
    stride: tl.tensor,
    inside: tl.tensor,
    INDEX: tl.constexpr,
    PARTS: tl.constexpr,
    FOLDS: tl.constexpr,
) -> tl.tensor:
    """Row `INDEX` of `ordered_sum`'s total, after that many of its halvings."""
    if FOLDS == 0:
        total = tl.load(first + INDEX * stride, inside, 0.0).to(tl.float32)
    else:
        COUNT: tl.constexpr = ((PARTS - 1) >> (FOLDS - 1)) + 1  # rows before the last halving
        total = _fold(first, stride, inside, INDEX, PARTS, FOLDS - 1)
        if INDEX < COUNT // 2:
            total += _fold(first, stride, inside, INDEX + COUNT - COUNT // 2, PARTS, FOLDS - 1)
    return total


@triton.jit
def _sum_kernel(
    partials: tl.tensor, out: tl.tensor, size: tl.tensor, PARTS: tl.constexpr, FOLDS: tl.constexpr, LANES: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    total = _fold(partials + place, tl.cast(size, tl.int64), place < size, 0, PARTS, FOLDS)
    tl.store(out + place, total.to(out.dtype.element_ty), place < size)


@triton.jit(do_not_specialize=["num_tokens"])
def _rms_norm_kernel(
    residual: tl.tensor | None,
    hidden_states: tl.tensor | None,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    residual_multiplier: tl.tensor,
    num_tokens: tl.tensor,
    PARTS: tl.constexpr,
    FOLDS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place, inside = token * WIDTH + column, (token < num_tokens) & (column < WIDTH)
    gain = tl.load(weight + column, column < WIDTH)
    if residual is not None:
        x = tl.load(residual + place, inside, 0.0)
    if hidden_states is not None:
        total = _fold(hidden_states + place, num_tokens.to(tl.int64) * WIDTH, inside, 0, PARTS, FOLDS)
        total = total.to(hidden_states.dtype.element_ty).to(tl.float32)  # as `_sum_kernel` rounds
        if residual is None:
            x = total
        else:
            x += total * residual_multiplier
            tl.store(residual + place, x, inside)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * gain
    tl.store(out + place, normed.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["num_tokens"])
def _mean_squares_kernel(
    x: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, run = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    column, width = tl.arange(0, COLUMNS)[None, :], FIRST + run * (SECOND - FIRST)
    inside = (token < num_tokens)[:, None] & (column < width)
    values = tl.load(x + token[:, None] * STRIDE + run * FIRST + column, inside, 0.0).to(tl.float32)
    tl.store(out + 2 * token + run, tl.sum(values * values, 1) / width, token < num_tokens)


@triton.jit(do_not_specialize=["num_tokens"])
def _normalize_columns_kernel(
    x: tl.tensor,
    means: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    num_tokens: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PARTS: tl.constexpr,
    FOLDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real, normed = token < num_tokens, column < FIRST + SECOND
    first = _fold(means + 2 * token, 2 * num_tokens, real, 0, PARTS, FOLDS)
    second = _fold(means + 2 * token + 1, 2 * num_tokens, real, 0, PARTS, FOLDS)
    factor = tl.where(column < FIRST, tl.rsqrt(first + eps), tl.rsqrt(second + eps))
    place = x + token * STRIDE + column
    values = tl.load(place, real & normed, 0.0).to(tl.float32) * factor * tl.load(weight + column, normed, 0.0)
    tl.store(place, values.to(x.dtype.element_ty), real & normed)


def sum_partials(partials: Tensor) -> Tensor:
    if (parts := len(partials)) == 1:
        return partials[0]
    out, lanes = torch.empty_like(partials[0]), 1024 * rows_per_program(partials, 1)
    _sum_kernel[(cdiv(out.numel(), lanes),)](
        partials, out, out.numel(), PARTS=parts, FOLDS=(parts - 1).bit_length(), LANES=lanes, enable_fp_fusion=False
    )
    return out


def rms_norm(
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    hidden_states: Tensor | None,
    residual_multiplier: float,
    dtype: torch.dtype,
) -> Tensor:
    """Without a `residual`, the norm of `hidden_states` alone."""
    source = hidden_states if residual is None else residual
    assert source is not None
    num_tokens, width = source.shape[-2:]
    out = source.new_empty(num_tokens, width, dtype=dtype)
    columns = padded(width)
    rows = max(1, 1024 // columns)
    parts = len(hidden_states) if hidden_states is not None and hidden_states.dim() == 3 else 1
    _rms_norm_kernel[(cdiv(num_tokens, rows),)](
        residual, hidden_states, weight, out, float(eps), float(residual_multiplier), num_tokens,
        PARTS=parts, FOLDS=(parts - 1).bit_length(), WIDTH=width, ROWS=rows, COLUMNS=columns,
        num_warps=8 if columns > 2048 else 4, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def mean_squares(x: Tensor, widths: tuple[int, int]) -> Tensor:
    out, columns = x.new_empty(len(x), 2, dtype=torch.float32), padded(max(widths))
    rows = max(1, 1024 // columns)
    _mean_squares_kernel[cdiv(len(x), rows), 2](
        x, out, len(x), STRIDE=x.stride(0), FIRST=widths[0], SECOND=widths[1], ROWS=rows, COLUMNS=columns,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


def normalize_columns(x: Tensor, widths: tuple[int, int], mean_squares: Tensor, weight: Tensor, eps: float) -> None:
    parts = len(mean_squares) if mean_squares.dim() == 3 else 1
    rows, columns = rows_per_program(x, 1), 1024
    _normalize_columns_kernel[cdiv(len(x), rows), cdiv(sum(widths), columns)](
        x, mean_squares, weight, float(eps), len(x), STRIDE=x.stride(0), FIRST=widths[0], SECOND=widths[1],
        PARTS=parts, FOLDS=(parts - 1).bit_length(), ROWS=rows, COLUMNS=columns, enable_fp_fusion=False,
    )  # fmt: skip
