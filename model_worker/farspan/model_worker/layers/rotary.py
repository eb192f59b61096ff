"""Rotary angles, computed as needed: a table for a million positions would take hundreds of megabytes."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from farspan.model_worker.models.spec import Llama3Scaling, RopeSpec

_WIDEST_LOOP = 64  # floats


class Rotary:
    """An angle is the float32 product of position and frequency, as in training, rounding error included."""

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
