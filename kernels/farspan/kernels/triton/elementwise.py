"""Elementwise ops on a GPU, each computed in float32 and rounded once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import cdiv

_LANES = 2048


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 it is the Taylor series, since 1 - exp(-2x) cancels there."""
    square, decayed = x * x, tl.exp(-2.0 * tl.abs(x))
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    size = (1.0 - decayed) / (1.0 + decayed)
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, -size, size))


@triton.jit
def _elementwise_kernel(
    x: tl.tensor,
    y: tl.tensor | None,
    out: tl.tensor,
    constant: tl.tensor,
    size: tl.tensor,
    OP: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    inside = place < size
    values = tl.load(x + place, inside, 0.0).to(tl.float32)
    if OP == "add":
        values = (values + tl.load(y + place, inside, 0.0).to(tl.float32)) * constant
    elif OP == "sigmoid_gate":
        values *= tl.sigmoid(tl.load(y + place, inside, 0.0).to(tl.float32))
    else:
        values = _tanh(values / constant) * constant
    tl.store(out + place, values.to(out.dtype.element_ty), inside)


def _launch(op: str, x: Tensor, y: Tensor | None, constant: float = 1.0, in_place: bool = False) -> Tensor:
    assert y is None or y.shape == x.shape
    x, y = x.contiguous(), None if y is None else y.contiguous()
    out = x if in_place else torch.empty_like(x)
    _elementwise_kernel[(cdiv(x.numel(), _LANES),)](
        x, y, out, float(constant), x.numel(), OP=op, LANES=_LANES, enable_fp_fusion=False
    )
    return out


def add(x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
    return _launch("add", x, y, scale)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _launch("sigmoid_gate", x, gate)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return _launch("soft_cap", logits, None, cap, in_place=True)
