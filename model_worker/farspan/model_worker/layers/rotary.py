"""Rotary angles, computed as needed: a table for a million positions would take hundreds of megabytes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_WIDEST_LOOP = 64  # floats


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    """Slows the low rotary frequencies by `factor`, keeps the high ones, and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True, slots=True)
class RopeSpec:
    rotary_dim: int
    theta: float
    scaling: Llama3Scaling | None = None


class Rotary:
    """The rotary angles: float32 products of position and frequency, with the rounding error that training had."""

    def __init__(self, spec: RopeSpec, device: torch.device) -> None:
        exponents = torch.arange(0, spec.rotary_dim, 2, dtype=torch.float32) / spec.rotary_dim
        frequencies = 1.0 / powers(spec.theta, exponents)
        self._frequencies = (_stretch(frequencies, spec.scaling) if spec.scaling else frequencies).to(device)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """[tokens, rotary_dim] float32. A row depends on its position alone."""
        return cos_sin_of(positions[:, None].float() * self._frequencies)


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


def _stretch(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    turns_in_context = scaling.original_max_positions / (2 * math.pi / frequencies)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns_in_context - scaling.low_freq_factor) / band).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
