"""Rotary angles, computed as needed: a table for a million positions would take hundreds of megabytes."""

import math

import numpy as np
import torch
from torch import Tensor

from farspan.model_worker.models.spec import Llama3Scaling, RopeSpec


class Rotary:
    """An angle is the float32 product of position and frequency, as in training, rounding error included."""

    def __init__(self, spec: RopeSpec, device: torch.device) -> None:
        exponents = torch.arange(0, spec.rotary_dim, 2, dtype=torch.float32) / spec.rotary_dim
        frequencies = 1.0 / spec.theta**exponents
        self._frequencies = (_stretch(frequencies, spec.scaling) if spec.scaling else frequencies).to(device)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """[tokens, rotary_dim] float32. A row depends on its position alone."""
        if positions.is_cuda:
            angles = positions[:, None].float() * self._frequencies
            return torch.cat([angles.cos(), angles.sin()], dim=1)
        # A float32 library may round a vector's body and its tail differently; float64 results round to the same.
        wide = (positions.numpy().astype(np.float32)[:, None] * self._frequencies.numpy()).astype(np.float64)
        return torch.from_numpy(np.concatenate([np.cos(wide), np.sin(wide)], axis=1, dtype=np.float32))


def _stretch(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    turns_in_context = scaling.original_max_positions / (2 * math.pi / frequencies)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns_in_context - scaling.low_freq_factor) / band).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
