"""Matrix products and gated MLPs in plain torch."""

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import Weight
from farspan.kernels.formats.row_major import stacks_of
from farspan.kernels.interface import PackedExperts
from farspan.kernels.specs import Activation


def values_of(weight: Weight) -> Tensor:
    return weight.double() if isinstance(weight, Tensor) else weight.dequantize(torch.float64)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    return x.double() @ values_of(weight).T + (0 if bias is None else bias)


def gated_mlp(x: Tensor, experts: PackedExperts, index: int, activation: Activation) -> Tensor:
    gate_up, down = (stack[index] for stack in stacks_of(experts))
    gate, up = linear(x, gate_up).chunk(2, dim=-1)
    if biases := experts.biases:
        gate, up = gate + biases.gate[index], up + biases.up[index]
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    gated = gate * torch.sigmoid(activation.alpha * gate + activation.cubic * gate**3) * (up + activation.up_offset)
    return linear(gated, down, biases.down[index] if biases else None)
