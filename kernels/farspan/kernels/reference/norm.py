"""RMSNorm in plain torch."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return x * (x.square().mean(dim=-1, keepdim=True) + eps).rsqrt() * weight


def mean_squares(x: Tensor, widths: tuple[int, int]) -> Tensor:
    runs = x[:, : sum(widths)].double().split(list(widths), dim=1)
    return torch.stack([run.square().mean(dim=1) for run in runs], dim=1).float()


def normalize_columns(x: Tensor, widths: tuple[int, int], mean_squares: Tensor, weight: Tensor, eps: float) -> None:
    totals = mean_squares.double().sum(dim=0) if mean_squares.ndim == 3 else mean_squares.double()
    factors = (totals + eps).rsqrt().repeat_interleave(torch.tensor(widths, device=x.device), dim=1)
    x[:, : sum(widths)] = x[:, : sum(widths)] * factors * weight
