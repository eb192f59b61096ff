"""The tuned CPU back end."""

import torch
from torch import Tensor

from farspan.kernels.attention.cpu import attention
from farspan.kernels.attention.cpu_cache import new_cache
from farspan.kernels.attention.cpu_routines import page_routines_address
from farspan.kernels.cpu.isa import available_instruction_sets, choose_instruction_set
from farspan.kernels.cpu.kernel import shared_pool
from farspan.kernels.interface import PackedExperts, PackedLinear
from farspan.kernels.linear.cpu import linear
from farspan.kernels.linear.cpu_packing import embed, new_panels, pack
from farspan.kernels.linear.cpu_routines import matmul_address
from farspan.kernels.linear.cpu_tiles import TileFormat
from farspan.kernels.moe.cpu import run_experts
from farspan.kernels.moe.cpu_routing import route
from farspan.kernels.msa.cpu_attention import sparse_attention
from farspan.kernels.msa.cpu_screen import screen_address
from farspan.kernels.msa.cpu_selection import select_blocks
from farspan.kernels.norm.cpu import rms_norm
from farspan.kernels.rope.cpu import rope_and_cache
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


class CpuOps:
    """Each kernel is compiled, or read from the cache on disk, when it is first called.

    `isa` is one of `available_instruction_sets()`, by default the fastest. `threads` defaults to the usable cores and
    never affects a result. Packed weights and caches suit only a back end with the same instruction set.
    """

    device = torch.device("cpu")
    mxfp8_method = "expanded to float32 inside the products"
    activation_dtype = torch.float32

    def __init__(
        self,
        dtype: torch.dtype,
        isa: str | None = None,
        threads: int | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise UnsupportedError(f"dtype {dtype} cannot run on the CPU: use bfloat16 or float32")
        chosen = choose_instruction_set(isa)
        self.dtype = dtype
        self.cache_dtype = checked_cache_dtype(dtype, cache_dtype)
        self._threads = shared_pool(threads)
        self.name = f"cpu ({chosen.name}, {self._threads.threads} threads)"
        self._width = chosen.panel_width
        forms = {kind: TileFormat(chosen, kind is torch.bfloat16, self._width) for kind in {dtype, torch.float32}}
        self._form = forms[dtype]
        self._matmuls = {kind: matmul_address(form) for kind, form in forms.items()}
        self._page_routines: dict[int, int] = {}  # by head size

    def pack_linear(self, weight: Tensor, dtype: torch.dtype | None = None) -> PackedLinear:
        out_features, in_features = weight.shape
        panels = new_panels((), out_features, in_features, self._width, dtype or self.dtype)
        pack(self._threads, panels, weight)
        return PackedLinear(panels, out_features, in_features)

    def new_experts(self, count: int, hidden_size: int, width: int, mxfp8: bool = False) -> PackedExperts:
        padded_width = width + -width % self._width
        gate_up = new_panels((count,), 2 * padded_width, hidden_size, self._width, self.dtype)
        down = new_panels((count,), hidden_size, width, self._width, self.dtype)
        return PackedExperts(gate_up, down, count, hidden_size, width)

    def set_expert(self, experts: PackedExperts, index: int, gate: Tensor, up: Tensor, down: Tensor) -> None:
        shape = (experts.width, experts.hidden_size)
        if not gate.shape == up.shape == down.shape[::-1] == shape:
            raise ValueError(f"gate and up must have shape {shape}, and down its transpose")
        pack(self._threads, experts.gate_up[index, 0::2], gate)
        pack(self._threads, experts.gate_up[index, 1::2], up)
        pack(self._threads, experts.down[index], down)

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache:
        return new_cache(spec, num_pages, self.dtype, self._width)

    def embed(self, token_ids: Tensor, table: PackedLinear, scale: float = 1.0) -> Tensor:
        return embed(self._threads, token_ids, table, scale)

    def rms_norm(
        self, residual: Tensor, weight: Tensor, eps: float, branch: Tensor | None = None, branch_scale: float = 1.0
    ) -> Tensor:
        return rms_norm(self._threads, residual, weight, eps, branch, branch_scale)

    def linear(self, x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None = None) -> Tensor:
        return linear(self._threads, self._matmuls[weight.data.dtype], x, weight)

    def mlp(
        self, x: Tensor, weights: PackedExperts, activation: Activation, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        return run_experts(self._threads, self._matmuls[weights.down.dtype], x, weights, None, activation)

    def route(self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(self._threads, self.linear(x, router), bias, routing)

    def moe(
        self,
        x: Tensor,
        experts: PackedExperts,
        expert_ids: Tensor,
        expert_weights: Tensor,
        activation: Activation,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        matmul = self._matmuls[experts.down.dtype]
        return run_experts(self._threads, matmul, x, experts, (expert_ids, expert_weights), activation)

    def rope_and_cache(
        self,
        projected: Tensor,
        spec: AttentionSpec,
        norms: HeadNorms | None,
        placement: TokenPlacement,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor | None]:
        return rope_and_cache(self._threads, projected, spec, norms, placement, cache)

    def attention(self, queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
        return attention(self._threads, self._routines(spec), self.dtype, queries, spec, batch, cache)

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        routines, screen = self._routines(spec), screen_address(self._form)
        return select_blocks(self._threads, routines, screen, self.dtype, index_queries, spec, batch, cache)

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return sparse_attention(self._threads, self._routines(spec), self.dtype, queries, blocks, spec, batch, cache)

    def _routines(self, spec: AttentionSpec) -> int:
        if spec.head_dim not in self._page_routines:
            self._page_routines[spec.head_dim] = page_routines_address(self._form, spec.head_dim)
        return self._page_routines[spec.head_dim]
