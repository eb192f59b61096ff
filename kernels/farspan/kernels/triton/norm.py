"""The sum of the ranks' partial results, the residual update and RMSNorm, in one pass on a GPU."""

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
    residual: tl.tensor,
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
    x = tl.load(residual + place, inside, 0.0)
    if hidden_states is not None:
        total = _fold(hidden_states + place, num_tokens.to(tl.int64) * WIDTH, inside, 0, PARTS, FOLDS)
        x += total.to(hidden_states.dtype.element_ty).to(tl.float32) * residual_multiplier  # as `_sum_kernel` rounds
        tl.store(residual + place, x, inside)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * gain
    tl.store(out + place, normed.to(out.dtype.element_ty), inside)


def sum_partials(partials: Tensor) -> Tensor:
    if (parts := len(partials)) == 1:
        return partials[0]
    out, lanes = torch.empty_like(partials[0]), 1024 * rows_per_program(partials, 1)
    _sum_kernel[(cdiv(out.numel(), lanes),)](
        partials, out, out.numel(), PARTS=parts, FOLDS=(parts - 1).bit_length(), LANES=lanes, enable_fp_fusion=False
    )
    return out


def rms_norm(
    residual: Tensor,
    weight: Tensor,
    eps: float,
    hidden_states: Tensor | None,
    residual_multiplier: float,
    dtype: torch.dtype,
) -> Tensor:
    num_tokens, width = residual.shape
    out = torch.empty_like(residual, dtype=dtype)
    columns = padded(width)
    rows = max(1, 1024 // columns)
    parts = len(hidden_states) if hidden_states is not None and hidden_states.dim() == 3 else 1
    _rms_norm_kernel[(cdiv(num_tokens, rows),)](
        residual, hidden_states, weight, out, float(eps), float(residual_multiplier), num_tokens,
        PARTS=parts, FOLDS=(parts - 1).bit_length(), WIDTH=width, ROWS=rows, COLUMNS=columns,
        num_warps=8 if columns > 2048 else 4, enable_fp_fusion=False,
    )  # fmt: skip
    return out
