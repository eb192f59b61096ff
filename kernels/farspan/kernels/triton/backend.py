"""The GPU back end."""

from collections.abc import Iterable

import torch
import triton
from torch import Tensor

from farspan.kernels.disk_cache import source_digest
from farspan.kernels.formats.matrix import WeightFormat
from farspan.kernels.formats.row_major import RowMajorStorage, matrix_of, stacks_of
from farspan.kernels.interface import GraphCapture, PackedExperts, PackedLinear
from farspan.kernels.recurrent import DeltaRuleSpec, StateCache
from farspan.kernels.specs import Activation, AttentionBatch, AttentionSpec, LayerCache, Routing
from farspan.kernels.triton import elementwise
from farspan.kernels.triton.attention.dense import attention
from farspan.kernels.triton.attention.merge import merge_attention
from farspan.kernels.triton.delta_rule.recurrence import gated_delta_rule
from farspan.kernels.triton.gemm.linear import embed, linear
from farspan.kernels.triton.gemm.product import expert_biases
from farspan.kernels.triton.limits import check_attention, check_delta_rule
from farspan.kernels.triton.moe.experts import moe
from farspan.kernels.triton.moe.routing import route
from farspan.kernels.triton.msa.attention import sparse_attention, sparse_attention_in_waves
from farspan.kernels.triton.msa.selection import select_blocks
from farspan.kernels.triton.norm import mean_squares, normalize_columns, rms_norm, sum_partials
from farspan.kernels.triton.rope import rope_and_cache
from farspan.kernels.triton.runtime import methods
from farspan.kernels.triton.runtime.chip import Chip, chip_of
from farspan.kernels.triton.runtime.graph import CudaGraphPool
from farspan.kernels.triton.sampling.launch import TritonSampling
from farspan.kernels.triton.vision.backend import TritonVision


class TritonOps(RowMajorStorage):
    """The `Ops` of a GPU. On the CPU they need Triton's interpreter, which cannot multiply in bfloat16."""

    add = staticmethod(elementwise.add)
    sigmoid_gate = staticmethod(elementwise.sigmoid_gate)
    soft_cap = staticmethod(elementwise.soft_cap)
    mean_squares = staticmethod(mean_squares)
    normalize_columns = staticmethod(normalize_columns)
    sum_partials = staticmethod(sum_partials)
    rope_and_cache = staticmethod(rope_and_cache)
    gated_delta_rule = staticmethod(gated_delta_rule)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None, cache_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, cache_dtype)
        self.chip = chip or chip_of(device)
        self.name = f"triton ({self.chip.arch})"
        self.activation_dtype = dtype
        self.vision, self.sampling = TritonVision(self.chip, dtype), TritonSampling()

    @property
    def build_id(self) -> str:
        versions = torch.__version__, triton.__version__
        return repr((self.platform.device_name, self.chip, versions, source_digest("triton")))

    def matmul_method(self, form: WeightFormat) -> str:
        return methods.describe(self.chip, self.dtype, form)

    def quantizes_activations(self, form: WeightFormat) -> bool:
        return methods.is_block_scaled(self.chip, self.dtype, form)

    def graph_capture(self) -> GraphCapture | None:
        return GraphCapture(CudaGraphPool().capture, replays_torch_ops=True) if self.device.type == "cuda" else None

    def new_cache(self, spec: AttentionSpec, num_pages: int, num_index_pages: int | None = None) -> LayerCache:
        check_attention(spec)
        return super().new_cache(spec, num_pages, num_index_pages)

    def new_state_cache(self, spec: DeltaRuleSpec, num_pages: int, max_drafts: int = 0) -> StateCache:
        check_delta_rule(spec)
        return super().new_state_cache(spec, num_pages, max_drafts)

    def embed(self, token_ids: Tensor, table: PackedLinear, scale: float = 1.0) -> Tensor:
        return embed(token_ids, matrix_of(table), scale)

    def rms_norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        hidden_states: Tensor | None = None,
        residual_multiplier: float = 1.0,
    ) -> Tensor:
        return rms_norm(residual, weight, eps, hidden_states, residual_multiplier, self.dtype)

    def normalize(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(None, weight, eps, x, 1.0, self.dtype)

    def linear(self, x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None = None) -> Tensor:
        return linear(self.chip, x, matrix_of(weight), (weight.bias, None), out_dtype)

    def mlp(
        self, x: Tensor, weights: PackedExperts, activation: Activation, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        (gate_up, down), (gate_up_biases, down_biases) = stacks_of(weights), expert_biases(weights)
        gated = linear(self.chip, x, gate_up, gate_up_biases, activation=activation)
        return linear(self.chip, gated, down, down_biases, out_dtype)

    def route(
        self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return route(self.chip, x, router, bias, routing, scales)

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
        return moe(self.chip, x, experts, expert_ids, expert_weights, activation, out_dtype, total_experts)

    def attention(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return attention(self.chip, queries, spec, batch, cache, sinks)

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return select_blocks(self.chip, index_queries, spec, batch, cache)

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return sparse_attention(self.chip, queries, blocks, spec, batch, cache)

    def block_candidates(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return select_blocks(self.chip, index_queries, spec, batch, cache, as_candidates=True)

    def partial_attention(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        blocks: Tensor | None = None,
    ) -> Tensor:
        check_attention(spec)  # it may have more heads than `new_cache` saw
        if blocks is None:
            return attention(self.chip, queries, spec, batch, cache, None, partial=True)
        return sparse_attention(self.chip, queries, blocks, spec, batch, cache, partial=True)

    def merge_attention(self, partials: Tensor, sinks: Tensor | None = None) -> Tensor:
        return merge_attention(partials, sinks, self.dtype)

    def sparse_attention_in_waves(
        self, queries: Tensor, waves: Iterable[Tensor], spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return sparse_attention_in_waves(self.chip, queries, waves, spec, batch, cache)
