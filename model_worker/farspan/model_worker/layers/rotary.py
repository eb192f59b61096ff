"""Rotary angles, computed as needed: a table for a million positions would take hundreds of megabytes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from farspan.model_worker.layers.rope_scaling import RopeScaling, YarnScaling

_WIDEST_LOOP = 64  # floats


@dataclass(frozen=True, slots=True)
class RopeSpec:
    rotary_dim: int
    theta: float
    scaling: RopeScaling | None = None


class Rotary:
    """The rotary angles: float32 products of position and frequency, with the rounding error that training had."""

    def __init__(self, spec: RopeSpec, device: torch.device) -> None:
        exponents = torch.arange(0, spec.rotary_dim, 2, dtype=torch.float32) / spec.rotary_dim
        periods, scaling = powers(spec.theta, exponents), spec.scaling
        self._frequencies = (scaling.frequencies(periods, spec.theta) if scaling else 1.0 / periods).to(device)
        self._magnitude = scaling.attention_factor if isinstance(scaling, YarnScaling) else 1.0

    def cos_sin(self, positions: Tensor) -> Tensor:
        """[tokens, rotary_dim] float32. A row depends on its position alone."""
        table = cos_sin_of(positions[:, None].float() * self._frequencies)
        return table if self._magnitude == 1 else table.mul_(self._magnitude)


def powers(base: float, exponents: Tensor) -> Tensor:
    """`base ** exponents`, the same with AVX2 and AVX-512. torch rounds what is left after whole vectors otherwise."""
    padded: Tensor = base ** pad(exponents, (0, -len(exponents) % _WIDEST_LOOP))
    return padded[: len(exponents)]


def cos_sin_of(angles: Tensor) -> Tensor:
    """Each row's cosines, then its sines. On the host they are rounded from float64, and so the same everywhere."""
    if angles.is_cuda:
        return torch.cat([angles.cos(), angles.sin()], dim=1)
    wide = angles.numpy().astype(np.float64)
    return torch.from_numpy(np.concatenate([np.cos(wide), np.sin(wide)], axis=1, dtype=np.float32))
