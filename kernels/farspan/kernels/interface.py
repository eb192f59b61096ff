"""The contract between models and back ends."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.formats.mxfp8 import Mxfp8Matrix, Weight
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
    scales: Tensor | None = None  # of MXFP8 codes

    @property
    def nbytes(self) -> int:
        return _total_bytes(self.data, self.scales)


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """A stack of gated MLPs of one size, in the back end's layout. A dense MLP is a stack of one."""

    gate_up: Tensor
    down: Tensor
    count: int
    hidden_size: int
    width: int
    gate_up_scales: Tensor | None = None  # of MXFP8 codes
    down_scales: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return _total_bytes(self.gate_up, self.down, self.gate_up_scales, self.down_scales)

    def check_fits(self, gate: Weight, up: Weight, down: Weight) -> None:
        shape, mxfp8 = (self.width, self.hidden_size), self.down_scales is not None
        if not gate.shape == up.shape == down.shape[::-1] == shape:
            raise ValueError(f"gate and up must have shape {shape}, and down its transpose")
        if any(isinstance(weight, Tensor) == mxfp8 for weight in (gate, up, down)):
            raise ValueError(f"this stack of experts takes {'only' if mxfp8 else 'no'} MXFP8 matrices")


def _total_bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


class WeightSizes(Protocol):
    """How much room a back end's layouts take."""

    @property
    def dtype(self) -> torch.dtype: ...

    def matrix_bytes(self, outputs: int, inputs: int, mxfp8: bool = False, dtype: torch.dtype | None = None) -> int:
        """Of the result of `pack_linear`, with its padding and scales. Each matrix of an expert takes as much."""


class Ops(Protocol):
    """A back end. A row's result never depends on the other rows, or on how a sequence is cut into steps.

    Weights are stored in `dtype` or as MXFP8, and caches in `cache_dtype`. Activations travel in `activation_dtype`,
    and sums are float32. Tensors are contiguous and on `device` unless noted, and may have no rows. No op waits for
    the device.
    """

    @property
    def name(self) -> str:
        """The back end and the instruction set or chip that it runs on, for logs."""

    @property
    def mxfp8_method(self) -> str:
        """How MXFP8 weights are multiplied here, for logs."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def cache_dtype(self) -> torch.dtype:
        """`dtype`, or `FP8`, which holds keys, values and index keys as `mxfp8.to_fp8` rounds them."""

    @property
    def activation_dtype(self) -> torch.dtype: ...

    @property
    def layouts(self) -> WeightSizes:
        """The room that packed weights take."""

    def quantize(self, weight: Tensor) -> Mxfp8Matrix:
        """`mxfp8.quantize` of `weight`, which may be on any device, done on this one."""

    def pack_linear(self, weight: Weight, dtype: torch.dtype | None = None) -> PackedLinear:
        """Copy `weight` [out, in], of any float type and on any device.

        `dtype` is float32 or the back end's own, and makes it store exactly that type, as a table for `embed` must.
        Without one it may round the values further, to a form that it multiplies faster.
        An MXFP8 matrix stays MXFP8, and serves `linear` and `embed`.
        """

    def new_experts(self, count: int, hidden_size: int, width: int, mxfp8: bool = False) -> PackedExperts:
        """Allocate a stack for `set_expert` to fill: with MXFP8 matrices if `mxfp8`, and otherwise with tensors."""

    def set_expert(self, experts: PackedExperts, index: int, gate: Weight, up: Weight, down: Weight) -> None:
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

    def mlp(
        self, x: Tensor, weights: PackedExperts, activation: Activation, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """A stack of one gated MLP, applied to every row. `out_dtype` may ask for float32."""

    def route(self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Expert ids (int32) and weights (float32), each [tokens, top_k + num_shared], best first and shared last.

        `router` and `bias` are float32. Ids are valid and distinct within a row even if `x` holds NaN.
        """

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
        """The weighted sum of each row's experts, added in a fixed order. `out_dtype` may ask for float32.

        A row's ids are distinct. With `partial`, any may be `NO_EXPERT`, which adds and costs nothing, whatever its
        weight.
        """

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
