"""The ops of a model with their sizes: what its weights take of memory, and what the self-check runs."""

from dataclasses import dataclass

import torch

from farspan.kernels.formats.matrix import WeightFormat
from farspan.kernels.interface import WeightSizes
from farspan.kernels.interface.vision import Gelu
from farspan.kernels.specs import Activation, AttentionSpec, Routing

FLOAT32_BYTES = 4


@dataclass(frozen=True, slots=True)
class LinearShape:
    outputs: int
    inputs: int
    format: WeightFormat | None = None
    is_table: bool = False  # `embed` reads it, so it keeps the model's dtype exactly

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return sizes.matrix_bytes(self.outputs, self.inputs, self.format, sizes.dtype if self.is_table else None)


@dataclass(frozen=True, slots=True)
class ExpertsShape:
    """A stack of gated MLPs. A dense MLP is a stack of one."""

    count: int
    hidden_size: int
    width: int
    activation: Activation
    gate_up_format: WeightFormat | None = None
    down_format: WeightFormat | None = None
    slots: int = 0  # the experts that a token takes; 0 for a dense MLP
    total_experts: int | None = None  # as for `Ops.moe`

    def weight_bytes(self, sizes: WeightSizes) -> int:
        up = sizes.matrix_bytes(self.width, self.hidden_size, self.gate_up_format)
        return self.count * (2 * up + sizes.matrix_bytes(self.hidden_size, self.width, self.down_format))


@dataclass(frozen=True, slots=True)
class RouterShape:
    num_experts: int
    hidden_size: int
    routing: Routing
    has_bias: bool

    def weight_bytes(self, sizes: WeightSizes) -> int:
        bias = FLOAT32_BYTES * self.num_experts * self.has_bias
        return sizes.matrix_bytes(self.num_experts, self.hidden_size, dtype=torch.float32) + bias


@dataclass(frozen=True, slots=True)
class NormShape:
    """An RMSNorm."""

    width: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return FLOAT32_BYTES * self.width


@dataclass(frozen=True, slots=True)
class AllReduceShape:
    """The sum of the ranks' partial results, alone and within the norm that follows it."""

    ranks: int
    width: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """Everything between a layer's two projections: head norms, rotation, the cache write and attention."""

    spec: AttentionSpec
    head_norms: bool

    def weight_bytes(self, sizes: WeightSizes) -> int:
        index_dim = self.spec.indexer.head_dim if self.spec.indexer else 0
        return 2 * FLOAT32_BYTES * (self.spec.head_dim + index_dim) * self.head_norms


@dataclass(frozen=True, slots=True)
class SamplerShape:
    vocab_size: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class AffineShape:
    """A vision tower's linear layer, with its bias and activation."""

    outputs: int
    inputs: int
    gelu: Gelu | None = None
    dtype: torch.dtype | None = None  # as for `pack_linear`

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return sizes.matrix_bytes(self.outputs, self.inputs, dtype=self.dtype) + FLOAT32_BYTES * self.outputs


@dataclass(frozen=True, slots=True)
class LayerNormShape:
    width: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return 2 * FLOAT32_BYTES * self.width


@dataclass(frozen=True, slots=True)
class VisionAttentionShape:
    num_heads: int
    head_dim: int
    rotary_dim: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return 0


Shape = (
    LinearShape
    | ExpertsShape
    | RouterShape
    | NormShape
    | AllReduceShape
    | AttentionShape
    | SamplerShape
    | AffineShape
    | LayerNormShape
    | VisionAttentionShape
)
