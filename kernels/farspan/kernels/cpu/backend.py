"""The tuned CPU back end."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from farspan.kernels.cpu.attention.cache import check_geometry, new_cache
from farspan.kernels.cpu.attention.dense import attention
from farspan.kernels.cpu.attention.merge import merge_attention
from farspan.kernels.cpu.attention.routines import INT16_FROM_GROUP, PageFormat, page_format
from farspan.kernels.cpu.column_norm import mean_squares, normalize_columns
from farspan.kernels.cpu.delta_rule.driver import gated_delta_rule
from farspan.kernels.cpu.delta_rule.state import new_state_cache
from farspan.kernels.cpu.elementwise import add, concatenate
from farspan.kernels.cpu.gates import sigmoid_gate, soft_cap
from farspan.kernels.cpu.gemm.embedding import embed
from farspan.kernels.cpu.gemm.linear import linear
from farspan.kernels.cpu.gemm.packing import new_panels, pack
from farspan.kernels.cpu.gemm.quantize_mxfp8 import quantize_mxfp8
from farspan.kernels.cpu.gemm.quantized.least_error import quantize_by_least_error
from farspan.kernels.cpu.gemm.quantized.select import QuantizedGemm, coding_of
from farspan.kernels.cpu.gemm.select import WeightLayouts, for_dtype
from farspan.kernels.cpu.gemm.weights import PanelExperts, PanelLinear
from farspan.kernels.cpu.moe.experts import run_experts
from farspan.kernels.cpu.moe.routing import route
from farspan.kernels.cpu.msa.attention import sparse_attention, sparse_attention_in_waves
from farspan.kernels.cpu.msa.selection import select_blocks
from farspan.kernels.cpu.norm import add_and_norm
from farspan.kernels.cpu.rope import rope_and_cache
from farspan.kernels.cpu.runtime import compiler
from farspan.kernels.cpu.runtime.graph import CpuGraph
from farspan.kernels.cpu.runtime.isa import available_instruction_sets, choose_instruction_set, host_processor
from farspan.kernels.cpu.runtime.kernel import shared_pool
from farspan.kernels.cpu.runtime.memory import clone
from farspan.kernels.cpu.sampling.launch import CpuSampling
from farspan.kernels.cpu.vision.backend import CpuVision
from farspan.kernels.formats.matrix import MXFP8, QuantizedMatrix, Weight, WeightFormat, format_of
from farspan.kernels.interface import ExpertBiases, GraphCapture, PackedExperts, PackedLinear
from farspan.kernels.ordered_sum import ordered_sum, summed
from farspan.kernels.platforms import Platform
from farspan.kernels.recurrent import DeltaRuleSpec, DeltaRuleWeights, StateCache
from farspan.kernels.specs import (
    Activation,
    AttentionBatch,
    AttentionSpec,
    HeadNorms,
    LayerCache,
    Routing,
    TokenPlacement,
    UnsupportedError,
    checked_cache_dtype,
)

__all__ = ["CpuOps", "available_instruction_sets"]

_METHODS = {
    "float32": "widened to float32 in registers",
    "int16": "16-bit integer products, with activations in fixed point",
    "int8": "8-bit integer products, with activations quantized too",
}


class CpuOps:
    """The `Ops` of the CPU. Each kernel is compiled, or read from the cache on disk, when it is first called.

    `isa` is one of `available_instruction_sets()`, by default the fastest. `threads` defaults to the usable cores and
    never affects a result. Packed weights and caches suit only a back end with the same instruction set.
    `shift_codes` chooses how MXFP8 codes become floats, by default the faster way on this processor.
    """

    device = torch.device("cpu")
    platform = Platform(device)
    activation_dtype = torch.float32
    sum_partials = staticmethod(ordered_sum)  # one CPU is fastest as one rank, so this has no kernel

    def __init__(
        self,
        dtype: torch.dtype,
        isa: str | None = None,
        threads: int | None = None,
        cache_dtype: torch.dtype | None = None,
        shift_codes: bool | None = None,
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise UnsupportedError(f"dtype {dtype} cannot run on the CPU: use bfloat16 or float32")
        chosen = for_dtype(choose_instruction_set(isa), dtype)
        self.dtype = dtype
        self.cache_dtype = checked_cache_dtype(dtype, cache_dtype)
        self.threads = shared_pool(threads)
        self.name = f"cpu ({chosen.name}, {self.threads.threads} threads)"
        self.isa = chosen
        shifted = host_processor().has_fast_subnormals if shift_codes is None else shift_codes
        self.layouts = WeightLayouts(chosen, dtype, "shifted" if shifted else "widened")
        self.sampling = CpuSampling(threads=self.threads.threads)

    @cached_property
    def vision(self) -> CpuVision:
        has_paged_attention = self.isa.lanes == 16 and self.isa.bf16_product in ("amx", "int16")
        paged = CpuOps(self.dtype, self.isa.name, self.threads.threads) if has_paged_attention else None
        return CpuVision(self, self.isa, self.threads, paged)

    @property
    def build_id(self) -> str:
        return repr((self.isa, compiler.build_id()))

    def graph_capture(self) -> GraphCapture:
        return GraphCapture(CpuGraph, replays_torch_ops=False)

    def clone(self, tensor: Tensor) -> Tensor:
        return clone(tensor)

    def matmul_method(self, form: WeightFormat) -> str:
        gemm = self.layouts.gemm(form)
        if gemm.pack_b:
            return "widened to BF16 a panel at a time"
        if isinstance(gemm, QuantizedGemm):
            return _METHODS[gemm.coding.operand]
        return f"{self.layouts.decoding} to float32 in registers"

    def quantizes_activations(self, form: WeightFormat) -> bool:
        return coding_of(self.isa, form).operand == "int8"

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return add(self.threads, x, y, scale)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return sigmoid_gate(self.threads, self.isa, x, gate)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return soft_cap(self.threads, self.isa, logits, cap)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return concatenate(self.threads, parts)

    def quantize(self, weight: Tensor, form: WeightFormat) -> QuantizedMatrix:
        if form == MXFP8:
            return quantize_mxfp8(self.threads, self.isa, weight)
        return quantize_by_least_error(self.threads, self.isa, weight, form)

    def pack_linear(self, weight: Weight, dtype: torch.dtype | None = None, bias: Tensor | None = None) -> PackedLinear:
        (out_features, in_features), form = weight.shape, format_of(weight)
        panels = new_panels(self.layouts.gemm(form, dtype), (), out_features, in_features)
        pack(self.threads, panels, slice(None), weight)
        return PanelLinear(out_features, in_features, form, panels, bias=bias)

    def new_experts(
        self,
        count: int,
        hidden_size: int,
        width: int,
        gate_up_format: WeightFormat | None = None,
        down_format: WeightFormat | None = None,
        biases: ExpertBiases | None = None,
    ) -> PackedExperts:
        gemm = self.layouts.gemm(gate_up_format)
        gate_up = new_panels(gemm, (count,), 2 * gemm.panel_count(width) * gemm.width, hidden_size)
        down = new_panels(self.layouts.gemm(down_format), (count,), hidden_size, width)
        return PanelExperts(count, hidden_size, width, gate_up_format, down_format, gate_up, down, biases=biases)

    def set_expert(self, experts: PackedExperts, index: int, gate: Weight, up: Weight, down: Weight) -> None:
        assert isinstance(experts, PanelExperts)
        experts.check_fits(gate, up, down)
        pack(self.threads, experts.gate_up, (index, slice(0, None, 2)), gate)
        pack(self.threads, experts.gate_up, (index, slice(1, None, 2)), up)
        pack(self.threads, experts.down, index, down)

    def new_cache(self, spec: AttentionSpec, num_pages: int, num_index_pages: int | None = None) -> LayerCache:
        check_geometry(spec)
        index_format = self.index_format(spec) if spec.indexer else None
        index_pages = num_pages if num_index_pages is None else num_index_pages
        return new_cache(spec, num_pages, self.page_format(spec), index_pages, index_format)

    def new_state_cache(self, spec: DeltaRuleSpec, num_pages: int, max_drafts: int = 0) -> StateCache:
        return new_state_cache(spec, num_pages, max_drafts)

    def embed(self, token_ids: Tensor, table: PackedLinear, scale: float = 1.0) -> Tensor:
        assert isinstance(table, PanelLinear)
        return embed(self.threads, token_ids, table, scale)

    def rms_norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        hidden_states: Tensor | None = None,
        residual_multiplier: float = 1.0,
    ) -> Tensor:
        return add_and_norm(self.threads, residual, summed(hidden_states), weight, None, eps, residual_multiplier)

    def normalize(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return add_and_norm(self.threads, ordered_sum(x) if x.ndim == 3 else x, None, weight, None, eps)

    def mean_squares(self, x: Tensor, widths: tuple[int, int]) -> Tensor:
        return mean_squares(self.threads, x, widths)

    def normalize_columns(
        self, x: Tensor, widths: tuple[int, int], mean_squares: Tensor, weight: Tensor, eps: float
    ) -> None:
        means = ordered_sum(mean_squares) if mean_squares.ndim == 3 else mean_squares
        normalize_columns(self.threads, x, widths, means, weight, eps)

    def linear(self, x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None = None) -> Tensor:
        assert isinstance(weight, PanelLinear)
        return linear(self.threads, x, weight)

    def mlp(
        self, x: Tensor, weights: PackedExperts, activation: Activation, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        assert isinstance(weights, PanelExperts)
        return run_experts(self.threads, x, weights, None, activation)

    def route(
        self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return route(self.threads, self.linear(x, router), bias, routing, scales)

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
        assert isinstance(experts, PanelExperts)
        routed, partial = (expert_ids, expert_weights), total_experts is not None
        return run_experts(self.threads, x, experts, routed, activation, partial)

    def rope_and_cache(
        self,
        projected: Tensor,
        spec: AttentionSpec,
        norms: HeadNorms | None,
        placement: TokenPlacement,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor | None]:
        return rope_and_cache(self.threads, projected, spec, norms, placement, cache)

    def attention(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return attention(self.threads, self.page_format(spec), queries, spec, batch, cache, sinks)

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return select_blocks(self.threads, self.index_format(spec), index_queries, spec, batch, cache)

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return sparse_attention(self.threads, self.page_format(spec), queries, blocks, spec, batch, cache)

    def block_candidates(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return select_blocks(
            self.threads, self.index_format(spec), index_queries, spec, batch, cache, as_candidates=True
        )

    def partial_attention(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        blocks: Tensor | None = None,
    ) -> Tensor:
        form = self._format_for_cache(spec, cache)
        if blocks is None:
            return attention(self.threads, form, queries, spec, batch, cache, None, partial=True)
        return sparse_attention(self.threads, form, queries, blocks, spec, batch, cache, partial=True)

    def merge_attention(self, partials: Tensor, sinks: Tensor | None = None) -> Tensor:
        return merge_attention(self.threads, partials, sinks)

    def sparse_attention_in_waves(
        self, queries: Tensor, waves: Iterable[Tensor], spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        """`sparse_attention`, bit for bit, over a selection that comes in parts (waves) of ascending blocks.

        Only a wave's own blocks need be in the cache and the block tables, which may be rewritten before each.
        """
        return sparse_attention_in_waves(self.threads, self.page_format(spec), queries, waves, spec, batch, cache)

    def gated_delta_rule(
        self,
        projected: Tensor,
        spec: DeltaRuleSpec,
        weights: DeltaRuleWeights,
        batch: AttentionBatch,
        num_drafts: Tensor,
        cache: StateCache,
    ) -> Tensor:
        return gated_delta_rule(self.threads, self.isa, projected, spec, weights, batch, num_drafts, cache)

    def page_format(self, spec: AttentionSpec) -> PageFormat:
        return page_format(
            self.isa, self.cache_dtype, spec.head_dim, spec.value_dim, spec.group_size >= INT16_FROM_GROUP
        )

    def _format_for_cache(self, spec: AttentionSpec, cache: LayerCache) -> PageFormat:
        """`page_format`, unless `cache` was laid out for another number of query heads, in other panels."""
        form = self.page_format(spec)
        if (form.keys.width, form.values.width) == (cache.keys.shape[4], cache.values.shape[4]):
            return form
        return page_format(
            self.isa, self.cache_dtype, spec.head_dim, spec.value_dim, spec.group_size < INT16_FROM_GROUP
        )

    def index_format(self, spec: AttentionSpec) -> PageFormat:
        """The page format of index keys. They are never converted to int16, since that would change the selection."""
        assert spec.indexer is not None
        return page_format(self.isa, self.cache_dtype, spec.indexer.head_dim, spec.indexer.head_dim)
