"""The contract between models and back ends."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.specs import (
    Activation,
    AttentionBatch,
    AttentionSpec,
    HeadNorms,
    LayerCache,
    Routing,
    TokenPlacement,
)


@dataclass(frozen=True, slots=True)
class PackedLinear:
    """A weight matrix in the layout that its back end reads fastest."""

    data: Tensor
    out_features: int
    in_features: int


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """A stack of gated MLPs of one size, in the back end's layout. A dense MLP is a stack of one."""

    gate_up: Tensor
    down: Tensor
    count: int
    hidden_size: int
    width: int


class Ops(Protocol):
    """A back end. A row's result never depends on the other rows, or on how a sequence is cut into steps.

    Weights and caches are stored in `dtype`, activations travel in `activation_dtype`, and sums are float32. Tensors
    are contiguous and on `device` unless noted, and may have no rows. No op waits for the device.
    """

    @property
    def name(self) -> str:
        """The back end and the instruction set or chip that it runs on, for logs."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def activation_dtype(self) -> torch.dtype: ...

    def pack_linear(self, weight: Tensor, dtype: torch.dtype | None = None) -> PackedLinear:
        """Copy `weight` [out, in], of any float type and on any device. `dtype` may ask for float32 storage."""

    def new_experts(self, count: int, hidden_size: int, width: int) -> PackedExperts:
        """Allocate a stack for `set_expert` to fill."""

    def set_expert(self, experts: PackedExperts, index: int, gate: Tensor, up: Tensor, down: Tensor) -> None:
        """Copy in one MLP: `gate` and `up` [width, hidden], `down` [hidden, width], as for `pack_linear`."""

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache:
        """Allocate pages without touching them. Raises `UnsupportedError` for a geometry that cannot run."""

    def embed(self, token_ids: Tensor, table: PackedLinear, scale: float = 1.0) -> Tensor:
        """Rows `token_ids` (int64) of `table` times `scale`, as float32. Tied models pass their output head."""

    def rms_norm(
        self, residual: Tensor, weight: Tensor, eps: float, branch: Tensor | None = None, branch_scale: float = 1.0
    ) -> Tensor:
        """Add `branch * branch_scale` to the float32 `residual` in place; return it normed, times float32 `weight`."""

    def linear(self, x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None = None) -> Tensor:
        """`x @ weight.T`. `out_dtype` may ask for float32."""

    def mlp(self, x: Tensor, weights: PackedExperts, activation: Activation) -> Tensor:
        """A stack of one gated MLP, applied to every row."""

    def route(self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Expert ids (int32) and weights (float32), each [tokens, top_k + num_shared], best first and shared last.

        `router` and `bias` are float32. Ids are valid and distinct within a row even if `x` holds NaN.
        """

    def moe(
        self, x: Tensor, experts: PackedExperts, expert_ids: Tensor, expert_weights: Tensor, activation: Activation
    ) -> Tensor:
        """The weighted sum of each row's experts, added in a fixed order."""

    def rope_and_cache(
        self,
        projected: Tensor,
        spec: AttentionSpec,
        norms: HeadNorms | None,
        placement: TokenPlacement,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor | None]:
        """Split `projected` by `spec.projection_widths`, norm and rotate all but v, and cache keys and values.

        Returns queries [tokens, heads, head_dim] and, in a sparse layer, index queries [tokens, kv_heads, index_dim].
        """

    def attention(self, queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
        """Causal attention over every cached token: [tokens, heads * head_dim]."""

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        """The blocks that each query and KV head attends to: [tokens, kv_heads, top_k] int32.

        A block's score is the largest product of the index query with an index key that it may see there. Forced
        blocks come first, then the best scores, ties going to the lowest block. The result is sorted by block
        number and ends in -1 where the sequence has too few. Blocks are valid and distinct even if scores are NaN.
        """

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        """Causal attention over the `blocks` from `select_blocks`: [tokens, heads * head_dim]."""
