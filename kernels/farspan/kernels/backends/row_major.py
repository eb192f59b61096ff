"""Storage for the back ends that read weights as checkpoints hold them."""

import torch
from torch import Tensor

from farspan.kernels.interface import PackedExperts, PackedLinear
from farspan.kernels.specs import PAGE_SIZE, AttentionSpec, LayerCache


class RowMajorStorage:
    """Weights are [out, in], with gate rows before up rows. Pages are [page, head, token, channel]."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack_linear(self, weight: Tensor, dtype: torch.dtype | None = None) -> PackedLinear:
        out_features, in_features = weight.shape
        return PackedLinear(self._empty(*weight.shape, dtype=dtype).copy_(weight), out_features, in_features)

    def new_experts(self, count: int, hidden_size: int, width: int) -> PackedExperts:
        gate_up, down = self._empty(count, 2 * width, hidden_size), self._empty(count, hidden_size, width)
        return PackedExperts(gate_up, down, count, hidden_size, width)

    def set_expert(self, experts: PackedExperts, index: int, gate: Tensor, up: Tensor, down: Tensor) -> None:
        experts.gate_up[index, : experts.width] = gate
        experts.gate_up[index, experts.width :] = up
        experts.down[index] = down

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache:
        shape = (num_pages, spec.num_kv_heads, PAGE_SIZE, spec.head_dim)
        index_keys = self._empty(num_pages, 1, PAGE_SIZE, spec.indexer.head_dim) if spec.indexer else None
        return LayerCache(self._empty(*shape), self._empty(*shape), index_keys)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
