"""RMSNorm in plain torch."""

from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return x * (x.square().mean(dim=-1, keepdim=True) + eps).rsqrt() * weight
