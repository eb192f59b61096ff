"""The contract between vision towers and back ends."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.interface.weights import PackedLinear

MAX_HEAD_DIM = 128


class Gelu(Enum):
    ERF = "erf"
    TANH = "tanh"


@dataclass(frozen=True, slots=True)
class Affine:
    """A linear layer with a bias."""

    weight: PackedLinear  # from the back end's `pack_linear`
    bias: Tensor  # [out] float32


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: Tensor  # [width] float32, like `bias`
    bias: Tensor
    eps: float


class VisionOps(Protocol):
    """What a tower needs beyond `Ops`, with the same types. Results depend on the arguments alone.

    Tensors are contiguous and have at least one row. No op waits for the device.
    """

    def affine(
        self, x: Tensor, layer: Affine, gelu: Gelu | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """`x @ weight.T + bias`, then `gelu` if there is one. `out_dtype` may ask for float32."""

    def layer_norm(
        self,
        residual: Tensor,
        norm: LayerNorm,
        hidden_states: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Add `hidden_states` to float32 `residual` in place; return its LayerNorm. `out_dtype` may ask for float32."""

    def attention(self, projected: Tensor, num_heads: int, cos_sin: Tensor | None = None) -> Tensor:
        """Every row attends to every row: [rows, heads * head_dim], in memory that is linear in the rows.

        A row of `projected` is its queries, keys and values, and may be overwritten. A row of the float32 `cos_sin` is
        n cosines and n sines, which rotate channels i and i + n of its queries and keys. The other channels stay.
        """
