"""Matrix products and gated MLPs in plain torch."""

import torch
from torch import Tensor

from farspan.kernels.specs import Activation


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return x.double() @ weight.double().T


def gated_mlp(x: Tensor, gate_up: Tensor, down: Tensor, activation: Activation) -> Tensor:
    gate, up = linear(x, gate_up).chunk(2, dim=-1)
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return linear(gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset), down)
