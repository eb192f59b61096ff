"""The GPU back end."""

from collections.abc import Iterable

import torch
import triton
from torch import Tensor

from farspan.kernels.disk_cache import source_digest
from farspan.kernels.formats.matrix import WeightFormat
from farspan.kernels.formats.row_major import RowMajorStorage, matrix_of, stacks_of
from farspan.kernels.interface import GraphCapture, PackedExperts, PackedLinear
from farspan.kernels.specs import Activation, AttentionBatch, AttentionSpec, LayerCache, Routing, UnsupportedError
from farspan.kernels.triton.attention.dense import attention
from farspan.kernels.triton.gemm.linear import embed, linear
from farspan.kernels.triton.moe.experts import moe
from farspan.kernels.triton.moe.routing import route
from farspan.kernels.triton.msa.attention import sparse_attention, sparse_attention_in_waves
from farspan.kernels.triton.msa.selection import select_blocks
from farspan.kernels.triton.norm import rms_norm, sum_partials
from farspan.kernels.triton.rope import rope_and_cache
from farspan.kernels.triton.runtime import methods
from farspan.kernels.triton.runtime.chip import Chip, chip_of
from farspan.kernels.triton.runtime.graph import CudaGraphPool
from farspan.kernels.triton.sampling.launch import TritonSampling
from farspan.kernels.triton.vision.backend import TritonVision

_HEAD_DIMS = range(16, 129, 16)
_MAX_GROUP_SIZE = 64  # a decode tile holds one token's whole group
_MAX_TOP_K = 64


class TritonOps(RowMajorStorage):
    """The `Ops` of a GPU. On the CPU they need Triton's interpreter, which cannot multiply in bfloat16."""

    sum_partials = staticmethod(sum_partials)
    rope_and_cache = staticmethod(rope_and_cache)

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

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache:
        head_dims = {"head_dim": spec.head_dim}
        if spec.indexer:
            head_dims["index head_dim"] = spec.indexer.head_dim
            if spec.indexer.top_k > _MAX_TOP_K:
                raise UnsupportedError(f"the GPU kernels select up to {_MAX_TOP_K} blocks, not {spec.indexer.top_k}")
        for name, size in head_dims.items():
            if size not in _HEAD_DIMS:
                raise UnsupportedError(f"the GPU kernels need a {name} that is a multiple of 16 up to 128, not {size}")
        if spec.group_size > _MAX_GROUP_SIZE:
            raise UnsupportedError(
                f"the GPU kernels take up to {_MAX_GROUP_SIZE} query heads for each KV head, not {spec.group_size}"
            )
        return super().new_cache(spec, num_pages)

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

    def linear(self, x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None = None) -> Tensor:
        return linear(self.chip, x, matrix_of(weight), out_dtype)

    def mlp(
        self, x: Tensor, weights: PackedExperts, activation: Activation, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        gate_up, down = stacks_of(weights)
        return linear(self.chip, linear(self.chip, x, gate_up, activation=activation), down, out_dtype)

    def route(self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        weight = matrix_of(router)
        assert isinstance(weight, Tensor)
        return route(self.chip, x, weight, bias, routing)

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

    def attention(self, queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
        return attention(self.chip, queries, spec, batch, cache)

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return select_blocks(self.chip, index_queries, spec, batch, cache)

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return sparse_attention(self.chip, queries, blocks, spec, batch, cache)

    def sparse_attention_in_waves(
        self, queries: Tensor, waves: Iterable[Tensor], spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return sparse_attention_in_waves(self.chip, queries, waves, spec, batch, cache)
