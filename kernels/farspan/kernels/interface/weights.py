"""Weights in a back end's own layout."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import Weight, WeightFormat, format_of


@dataclass(frozen=True, slots=True)
class PackedLinear:
    """A weight matrix in the layout that its back end reads fastest. Each back end has a subclass with the data."""

    out_features: int
    in_features: int
    format: WeightFormat | None  # None if it is not quantized
    bias: Tensor | None = field(default=None, kw_only=True)  # [out_features] float32

    @property
    def nbytes(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class ExpertBiases:
    """The float32 biases of a stack of gated MLPs."""

    gate: Tensor  # [count, width]
    up: Tensor  # [count, width]
    down: Tensor  # [count, hidden_size]


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """A stack of gated MLPs of one size, likewise. A dense MLP is a stack of one."""

    count: int
    hidden_size: int
    width: int
    gate_up_format: WeightFormat | None
    down_format: WeightFormat | None
    biases: ExpertBiases | None = field(default=None, kw_only=True)

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    def check_fits(self, gate: Weight, up: Weight, down: Weight) -> None:
        if not gate.shape == up.shape == down.shape[::-1] == (shape := (self.width, self.hidden_size)):
            raise ValueError(f"gate and up must have shape {shape}, and down its transpose")
        if [*map(format_of, (gate, up, down))] != [self.gate_up_format, self.gate_up_format, self.down_format]:
            formats = (form or "unquantized" for form in (self.gate_up_format, self.down_format))
            raise ValueError("this stack of experts takes {} gate and up, and {} down".format(*formats))


class WeightSizes(Protocol):
    """The sizes of weights in a back end's layouts."""

    @property
    def dtype(self) -> torch.dtype: ...

    def matrix_bytes(
        self, outputs: int, inputs: int, form: WeightFormat | None = None, dtype: torch.dtype | None = None
    ) -> int:
        """The size of a result of `pack_linear`, or of one matrix of an expert, with its padding and scales."""
