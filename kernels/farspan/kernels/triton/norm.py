"""The residual update and RMSNorm in one pass on a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import cdiv
from farspan.kernels.triton.runtime.work import padded


@triton.jit(do_not_specialize=["num_tokens"])
def _rms_norm_kernel(
    residual: tl.tensor,
    hidden_states: tl.tensor | None,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    residual_multiplier: tl.tensor,
    num_tokens: tl.tensor,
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
        x += tl.load(hidden_states + place, inside, 0.0).to(tl.float32) * residual_multiplier
        tl.store(residual + place, x, inside)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * gain
    tl.store(out + place, normed.to(out.dtype.element_ty), inside)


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
    _rms_norm_kernel[(cdiv(num_tokens, rows),)](
        residual, hidden_states, weight, out, float(eps), float(residual_multiplier), num_tokens,
        WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=8 if columns > 2048 else 4, enable_fp_fusion=False,
    )  # fmt: skip
    return out
