"""The oracle for the tuned back ends: obvious torch in float64, rounded once to float32."""

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import WeightFormat
from farspan.kernels.formats.row_major import RowMajorStorage, matrix_of
from farspan.kernels.interface import PackedExperts, PackedLinear
from farspan.kernels.ordered_sum import ordered_sum, summed
from farspan.kernels.reference import attention, delta_rule, linear, moe, msa, norm, rope
from farspan.kernels.reference import sampling as reference_sampling
from farspan.kernels.reference.vision import ReferenceVision
from farspan.kernels.specs import Activation, Routing


class ReferenceOps(RowMajorStorage):
    """The `Ops` in plain torch, on any device. They are slow, synchronous, and batch-invariant only up to rounding."""

    name = build_id = "reference"
    activation_dtype = torch.float32
    vision, sampling = ReferenceVision(), reference_sampling

    sum_partials = staticmethod(ordered_sum)
    rope_and_cache = staticmethod(rope.rope_and_cache)
    select_blocks = staticmethod(msa.select_blocks)
    sparse_attention = staticmethod(msa.sparse_attention)
    block_candidates = staticmethod(msa.block_candidates)
    partial_attention = staticmethod(attention.partial_attention)
    merge_attention = staticmethod(attention.merge_attention)
    attention = staticmethod(attention.attention)
    gated_delta_rule = staticmethod(delta_rule.gated_delta_rule)
    mean_squares = staticmethod(norm.mean_squares)
    normalize_columns = staticmethod(norm.normalize_columns)

    def matmul_method(self, form: WeightFormat) -> str:
        return "expanded to float64 by torch"

    def quantizes_activations(self, form: WeightFormat) -> bool:
        return False

    def graph_capture(self) -> None:
        return None

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return ((x.float() + y) * scale).to(x.dtype)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return (x * gate.double().sigmoid()).float()

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return (cap * (logits.double() / cap).tanh()).float()

    def embed(self, token_ids: Tensor, table: PackedLinear, scale: float = 1.0) -> Tensor:
        return linear.values_of(matrix_of(table)[token_ids]).float() * scale

    def rms_norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        hidden_states: Tensor | None = None,
        residual_multiplier: float = 1.0,
    ) -> Tensor:
        if (hidden_states := summed(hidden_states)) is not None:
            residual += hidden_states.float() * residual_multiplier
        return norm.rms_norm(residual, weight, eps).float()

    def normalize(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.rms_norm(ordered_sum(x) if x.ndim == 3 else x, weight, eps).float()

    def linear(self, x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None = None) -> Tensor:
        return linear.linear(x, matrix_of(weight), weight.bias).float()

    def mlp(
        self, x: Tensor, weights: PackedExperts, activation: Activation, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        return linear.gated_mlp(x, weights, 0, activation).float()

    def route(
        self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return moe.route(linear.linear(x, matrix_of(router), router.bias), bias, routing, scales)

    def moe(
        self,
        x: Tensor,
        experts: PackedExperts,
        expert_ids: Tensor,
        expert_weights: Tensor,
        activation: Activation,
        out_dtype: torch.dtype | None = None,
        total_experts: int | None = None,
    ) -> Tensor:
        return moe.moe(x, experts, expert_ids, expert_weights, activation).float()
