"""The ops of a model with their sizes: what its weights take of memory, and what the self-check runs."""

from dataclasses import dataclass
from typing import Literal

import torch

from farspan.kernels.formats.matrix import WeightFormat
from farspan.kernels.interface import WeightSizes
from farspan.kernels.interface.vision import Gelu
from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.kernels.specs import Activation, AttentionSpec, Routing

FLOAT32_BYTES = 4


@dataclass(frozen=True, slots=True)
class LinearShape:
    outputs: int
    inputs: int
    format: WeightFormat | None = None
    is_table: bool = False  # `embed` reads it, so it keeps the model's dtype exactly
    has_bias: bool = False

    def weight_bytes(self, sizes: WeightSizes) -> int:
        matrix = sizes.matrix_bytes(self.outputs, self.inputs, self.format, sizes.dtype if self.is_table else None)
        return matrix + FLOAT32_BYTES * self.outputs * self.has_bias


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
    has_biases: bool = False

    def weight_bytes(self, sizes: WeightSizes) -> int:
        up = sizes.matrix_bytes(self.width, self.hidden_size, self.gate_up_format)
        biases = FLOAT32_BYTES * (2 * self.width + self.hidden_size) * self.has_biases
        return self.count * (2 * up + biases + sizes.matrix_bytes(self.hidden_size, self.width, self.down_format))


@dataclass(frozen=True, slots=True)
class RouterShape:
    num_experts: int
    hidden_size: int
    routing: Routing
    has_bias: bool  # for the choice alone
    has_logit_bias: bool = False
    has_scales: bool = False

    def weight_bytes(self, sizes: WeightSizes) -> int:
        vectors = FLOAT32_BYTES * self.num_experts * (self.has_bias + self.has_logit_bias + self.has_scales)
        return sizes.matrix_bytes(self.num_experts, self.hidden_size, dtype=torch.float32) + vectors


@dataclass(frozen=True, slots=True)
class NormShape:
    """An RMSNorm."""

    width: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return FLOAT32_BYTES * self.width


@dataclass(frozen=True, slots=True)
class ColumnNormShape:
    """RMSNorms over the first two runs of a projection's columns."""

    widths: tuple[int, int]
    columns: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return FLOAT32_BYTES * sum(self.widths)


@dataclass(frozen=True, slots=True)
class ElementwiseShape:
    """An op with no weights."""

    op: Literal["add", "sigmoid_gate", "soft_cap"]
    width: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class AllReduceShape:
    """The sum of the ranks' partial results, alone and within the norm that follows it."""

    ranks: int
    width: int

    def weight_bytes(self, sizes: WeightSizes) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """Everything between a layer's two projections: head norms, rotation, the cache write and attention.

    Under context parallelism a rank has the keys and values of every `stride`th block, and attends to them with the
    queries of `stride` ranks, each of which has `spec.num_heads`. It has the index keys of every `index_stride`th.
    """

    spec: AttentionSpec
    head_norms: bool
    value_norm: bool = False
    sinks: bool = False
    stride: int = 1
    index_stride: int = 1

    def weight_bytes(self, sizes: WeightSizes) -> int:
        index_dim = self.spec.indexer.head_dim if self.spec.indexer else 0
        norms = 2 * (self.spec.head_dim + index_dim) * self.head_norms + self.spec.value_dim * self.value_norm
        return FLOAT32_BYTES * (norms + self.spec.num_heads * self.sinks)


@dataclass(frozen=True, slots=True)
class DeltaRuleShape:
    """Everything between a Gated DeltaNet layer's two projections."""

    spec: DeltaRuleSpec

    def weight_bytes(self, sizes: WeightSizes) -> int:
        spec = self.spec
        return FLOAT32_BYTES * (spec.conv_width * spec.conv_channels + 2 * spec.num_value_heads + spec.value_dim)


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
    | ColumnNormShape
    | ElementwiseShape
    | AllReduceShape
    | AttentionShape
    | DeltaRuleShape
    | SamplerShape
    | AffineShape
    | LayerNormShape
    | VisionAttentionShape
)
