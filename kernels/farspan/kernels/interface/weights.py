"""Weights in a back end's own layout."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.formats.mxfp8 import Weight


@dataclass(frozen=True, slots=True)
class PackedLinear:
    """A weight matrix in the layout that its back end reads fastest."""

    data: Tensor
    out_features: int
    in_features: int
    scales: Tensor | None = None  # of MXFP8 codes

    @property
    def nbytes(self) -> int:
        return _total_bytes(self.data, self.scales)


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """A stack of gated MLPs of one size, in the back end's layout. A dense MLP is a stack of one."""

    gate_up: Tensor
    down: Tensor
    count: int
    hidden_size: int
    width: int
    gate_up_scales: Tensor | None = None  # of MXFP8 codes
    down_scales: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return _total_bytes(self.gate_up, self.down, self.gate_up_scales, self.down_scales)

    def check_fits(self, gate: Weight, up: Weight, down: Weight) -> None:
        shape, mxfp8 = (self.width, self.hidden_size), self.down_scales is not None
        if not gate.shape == up.shape == down.shape[::-1] == shape:
            raise ValueError(f"gate and up must have shape {shape}, and down its transpose")
        if any(isinstance(weight, Tensor) == mxfp8 for weight in (gate, up, down)):
            raise ValueError(f"this stack of experts takes {'only' if mxfp8 else 'no'} MXFP8 matrices")


def _total_bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


class WeightSizes(Protocol):
    """The sizes of weights in a back end's layouts."""

    @property
    def dtype(self) -> torch.dtype: ...

    def matrix_bytes(self, outputs: int, inputs: int, mxfp8: bool = False, dtype: torch.dtype | None = None) -> int:
        """The size of a result of `pack_linear`, or of one matrix of an expert, with its padding and scales."""
