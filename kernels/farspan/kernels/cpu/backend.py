"""The tuned CPU back end."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from farspan.kernels.cpu.attention.cache import new_cache
from farspan.kernels.cpu.attention.dense import attention
from farspan.kernels.cpu.attention.int16 import FIXED_FROM_GROUP
from farspan.kernels.cpu.attention.routines import fixed_page_routines_address, page_routines_address
from farspan.kernels.cpu.gemm.linear import linear
from farspan.kernels.cpu.gemm.matmul import fixed_matmul_address, matmul_address
from farspan.kernels.cpu.gemm.packing import FIXED, embed, new_panels, pack
from farspan.kernels.cpu.gemm.packing_mxfp8 import embed_mxfp8, mxfp8_matmul_address, new_mxfp8_panels, pack_mxfp8
from farspan.kernels.cpu.gemm.quantize import quantize
from farspan.kernels.cpu.gemm.tiles.fma import TileFormat
from farspan.kernels.cpu.gemm.tiles.mxfp8 import Mxfp8Format
from farspan.kernels.cpu.moe.experts import run_experts
from farspan.kernels.cpu.moe.routing import route
from farspan.kernels.cpu.msa.attention import sparse_attention, sparse_attention_in_waves
from farspan.kernels.cpu.msa.prefilter import screen_address
from farspan.kernels.cpu.msa.selection import select_blocks
from farspan.kernels.cpu.norm import rms_norm
from farspan.kernels.cpu.rope import rope_and_cache
from farspan.kernels.cpu.runtime.isa import available_instruction_sets, choose_instruction_set, host_processor
from farspan.kernels.cpu.runtime.kernel import shared_pool
from farspan.kernels.formats.mxfp8 import Mxfp8Matrix, Weight
from farspan.kernels.interface import PackedExperts, PackedLinear
from farspan.kernels.specs import (
    FP8,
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


@dataclass(frozen=True, slots=True)
class PanelLinear(PackedLinear):
    extreme: bool = False  # it is MXFP8 with NaN or a huge scale, which takes slower tiles


@dataclass(frozen=True, slots=True)
class PanelExperts(PackedExperts):
    extreme: set[int] = field(default_factory=set)  # the experts that are


class CpuOps:
    """Each kernel is compiled, or read from the cache on disk, when it is first called.

    `isa` is one of `available_instruction_sets()`, by default the fastest. `threads` defaults to the usable cores and
    never affects a result. Packed weights and caches suit only a back end with the same instruction set.
    `shift_codes` chooses how MXFP8 codes become floats, by default the faster way on this processor.
    """

    device = torch.device("cpu")
    activation_dtype = torch.float32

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
        chosen = choose_instruction_set(isa)
        self.dtype = dtype
        self.cache_dtype = checked_cache_dtype(dtype, cache_dtype)
        self.threads = shared_pool(threads)
        self.name = f"cpu ({chosen.name}, {self.threads.threads} threads)"
        self.isa, self._width = chosen, chosen.panel_width
        self._matmuls = {
            kind: matmul_address(TileFormat(chosen, kind.itemsize, self._width)) for kind in {dtype, torch.float32}
        }
        self._weight_dtype = FIXED if chosen.fixed_point and dtype is torch.bfloat16 else dtype
        if self._weight_dtype is FIXED:
            self._matmuls[FIXED] = fixed_matmul_address(chosen)
        self._mxfp8_matmuls: dict[bool, int] = {}  # by whether the matrix is extreme
        self._shifted = host_processor().has_fast_subnormals if shift_codes is None else shift_codes
        self.mxfp8_method = f"{'shifted' if self._shifted else 'widened'} to float32 in registers"
        self._cache_form = TileFormat(chosen, self.cache_dtype.itemsize, self._width)
        self._page_routines: dict[int, int] = {}  # by head size

    def quantize(self, weight: Tensor) -> Mxfp8Matrix:
        return quantize(self.threads, self.isa, weight)

    def pack_linear(self, weight: Weight, dtype: torch.dtype | None = None) -> PackedLinear:
        out_features, in_features = weight.shape
        mxfp8 = isinstance(weight, Mxfp8Matrix)
        panels, scales = self._new_panels((), out_features, in_features, FP8 if mxfp8 else dtype or self._weight_dtype)
        extreme = self._pack(weight, panels, scales, slice(None))
        return PanelLinear(panels, out_features, in_features, scales, extreme)

    def new_experts(self, count: int, hidden_size: int, width: int, mxfp8: bool = False) -> PackedExperts:
        padded_width, dtype = width + -width % self._width, FP8 if mxfp8 else self._weight_dtype
        gate_up, gate_up_scales = self._new_panels((count,), 2 * padded_width, hidden_size, dtype)
        down, down_scales = self._new_panels((count,), hidden_size, width, dtype)
        return PanelExperts(gate_up, down, count, hidden_size, width, gate_up_scales, down_scales)

    def set_expert(self, experts: PackedExperts, index: int, gate: Weight, up: Weight, down: Weight) -> None:
        assert isinstance(experts, PanelExperts)
        experts.check_fits(gate, up, down)
        extreme = self._pack(gate, experts.gate_up, experts.gate_up_scales, (index, slice(0, None, 2)))
        extreme |= self._pack(up, experts.gate_up, experts.gate_up_scales, (index, slice(1, None, 2)))
        extreme |= self._pack(down, experts.down, experts.down_scales, index)
        if extreme:
            experts.extreme.add(index)

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache:
        return new_cache(spec, num_pages, self.cache_dtype, self._width)

    def embed(self, token_ids: Tensor, table: PackedLinear, scale: float = 1.0) -> Tensor:
        return (embed if table.scales is None else embed_mxfp8)(self.threads, token_ids, table, scale)

    def rms_norm(
        self, residual: Tensor, weight: Tensor, eps: float, branch: Tensor | None = None, branch_scale: float = 1.0
    ) -> Tensor:
        return rms_norm(self.threads, residual, weight, eps, branch, branch_scale)

    def linear(self, x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None = None) -> Tensor:
        return linear(self.threads, self._matmul(weight, weight.data.dtype), x, weight)

    def mlp(
        self, x: Tensor, weights: PackedExperts, activation: Activation, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        return run_experts(self.threads, self._matmul(weights, weights.down.dtype), x, weights, None, activation)

    def route(self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(self.threads, self.linear(x, router), bias, routing)

    def moe(
        self,
        x: Tensor,
        experts: PackedExperts,
        expert_ids: Tensor,
        expert_weights: Tensor,
        activation: Activation,
        out_dtype: torch.dtype | None = None,
        partial: bool = False,
    ) -> Tensor:
        matmul = self._matmul(experts, experts.down.dtype)
        return run_experts(self.threads, matmul, x, experts, (expert_ids, expert_weights), activation, partial)

    def rope_and_cache(
        self,
        projected: Tensor,
        spec: AttentionSpec,
        norms: HeadNorms | None,
        placement: TokenPlacement,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor | None]:
        return rope_and_cache(self.threads, projected, spec, norms, placement, cache)

    def attention(self, queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
        return attention(self.threads, self._routines(spec), self.cache_dtype, queries, spec, batch, cache)

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        routines, screen = self._float_routines(spec), screen_address(self._cache_form)
        return select_blocks(self.threads, routines, screen, self.cache_dtype, index_queries, spec, batch, cache)

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return sparse_attention(
            self.threads, self._routines(spec), self.cache_dtype, queries, blocks, spec, batch, cache
        )

    def sparse_attention_in_waves(
        self, queries: Tensor, waves: Iterable[Tensor], spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        """The bits of `sparse_attention`, from a selection in parts, each with later blocks than the one before.

        Only a wave's own blocks need be in the cache and the block tables, which may be rewritten before each.
        """
        return sparse_attention_in_waves(
            self.threads, self._routines(spec), self.cache_dtype, queries, waves, spec, batch, cache
        )

    def attends_in_fixed_point(self, spec: AttentionSpec) -> bool:
        return self.isa.fixed_point and self.cache_dtype is torch.bfloat16 and spec.group_size >= FIXED_FROM_GROUP

    def _routines(self, spec: AttentionSpec) -> int:
        return (
            fixed_page_routines_address(self.isa) if self.attends_in_fixed_point(spec) else self._float_routines(spec)
        )

    def _float_routines(self, spec: AttentionSpec) -> int:
        if spec.head_dim not in self._page_routines:
            self._page_routines[spec.head_dim] = page_routines_address(self._cache_form, spec.head_dim)
        return self._page_routines[spec.head_dim]

    def _new_panels(
        self, stack: tuple[int, ...], columns: int, depth: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        if dtype is FP8:
            return new_mxfp8_panels(stack, columns, depth, self._width)
        return new_panels(stack, columns, depth, self._width, dtype), None

    def _pack(
        self, weight: Weight, panels: Tensor, scales: Tensor | None, place: int | slice | tuple[int, slice]
    ) -> bool:
        """Returns whether `weight` is an extreme MXFP8 matrix."""
        if isinstance(weight, Tensor):
            pack(self.threads, self.isa, panels[place], weight)
            return False
        assert scales is not None
        return pack_mxfp8(self.threads, panels[place], scales[place], weight)

    def _matmul(self, weights: PackedLinear | PackedExperts, dtype: torch.dtype) -> int:
        if dtype is not FP8:
            return self._matmuls[dtype]
        assert isinstance(weights, PanelLinear | PanelExperts)
        extreme = bool(weights.extreme)
        if extreme not in self._mxfp8_matmuls:
            form = Mxfp8Format(self.isa, self._shifted and not extreme, extreme)
            self._mxfp8_matmuls[extreme] = mxfp8_matmul_address(form)
        return self._mxfp8_matmuls[extreme]
