"""Matrix products and gated MLPs in plain torch."""

import torch
from torch import Tensor

from farspan.kernels.formats.mxfp8 import Mxfp8Matrix, dequantize
from farspan.kernels.interface import PackedExperts
from farspan.kernels.specs import FP8, Activation


def stored(data: Tensor, scales: Tensor | None, index: Tensor | int | slice = slice(None)) -> Tensor:
    """The values of `data[index]`, which is a matrix."""
    if scales is None:
        return data[index]
    return dequantize(Mxfp8Matrix(data.view(torch.uint8)[index].view(FP8), scales[index]), torch.float64)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return x.double() @ weight.double().T


def gated_mlp(x: Tensor, experts: PackedExperts, index: int, activation: Activation) -> Tensor:
    gate_up = stored(experts.gate_up, experts.gate_up_scales, index)
    down = stored(experts.down, experts.down_scales, index)
    gate, up = linear(x, gate_up).chunk(2, dim=-1)
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return linear(gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset), down)
