"""Storage for the back ends that read weights as checkpoints hold them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.formats.mxfp8 import BLOCK, Mxfp8Matrix, Weight, quantize, scales_shape
from farspan.kernels.interface import PackedExperts, PackedLinear
from farspan.kernels.platforms import platform_of
from farspan.kernels.specs import FP8, PAGE_SIZE, AttentionSpec, LayerCache, checked_cache_dtype


@dataclass(frozen=True, slots=True)
class RowMajorSizes:
    """The `WeightSizes` of matrices that have no padding."""

    dtype: torch.dtype

    def matrix_bytes(self, outputs: int, inputs: int, mxfp8: bool = False, dtype: torch.dtype | None = None) -> int:
        return outputs * (inputs + inputs // BLOCK if mxfp8 else inputs * (dtype or self.dtype).itemsize)


class RowMajorStorage:
    """Row-major storage: weights are [out, in], gate rows before up rows; pages are [page, head, token, channel]."""

    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.platform = platform_of(device)
        self.layouts = RowMajorSizes(dtype)
        self.cache_dtype = checked_cache_dtype(dtype, cache_dtype)

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def quantize(self, weight: Tensor) -> Mxfp8Matrix:
        return quantize(weight.to(self.device))

    def pack_linear(self, weight: Weight, dtype: torch.dtype | None = None) -> PackedLinear:
        out_features, in_features = weight.shape
        data, scales = self._matrices((), out_features, in_features, not isinstance(weight, Tensor), dtype)
        _copy(weight, data, scales, slice(None))
        return PackedLinear(data, out_features, in_features, scales)

    def new_experts(self, count: int, hidden_size: int, width: int, mxfp8: bool = False) -> PackedExperts:
        gate_up, gate_up_scales = self._matrices((count,), 2 * width, hidden_size, mxfp8)
        down, down_scales = self._matrices((count,), hidden_size, width, mxfp8)
        return PackedExperts(gate_up, down, count, hidden_size, width, gate_up_scales, down_scales)

    def set_expert(self, experts: PackedExperts, index: int, gate: Weight, up: Weight, down: Weight) -> None:
        experts.check_fits(gate, up, down)
        _copy(gate, experts.gate_up, experts.gate_up_scales, (index, slice(experts.width)))
        _copy(up, experts.gate_up, experts.gate_up_scales, (index, slice(experts.width, None)))
        _copy(down, experts.down, experts.down_scales, index)

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache:
        def pages(heads: int, head_dim: int) -> Tensor:
            return self._empty((num_pages, heads, PAGE_SIZE, head_dim), self.cache_dtype)

        keys, values = pages(spec.num_kv_heads, spec.head_dim), pages(spec.num_kv_heads, spec.head_dim)
        return LayerCache(keys, values, pages(1, spec.indexer.head_dim) if spec.indexer else None)

    def _matrices(
        self, stack: tuple[int, ...], rows: int, inputs: int, mxfp8: bool, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor | None]:
        scales = self._empty((*stack, *scales_shape((rows, inputs))), torch.uint8) if mxfp8 else None
        return self._empty((*stack, rows, inputs), FP8 if mxfp8 else dtype or self.dtype), scales

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _copy(weight: Weight, data: Tensor, scales: Tensor | None, place: int | slice | tuple[int, slice]) -> None:
    if isinstance(weight, Tensor):
        data[place] = weight
    else:
        assert scales is not None
        data[place], scales[place] = weight.codes, weight.scales
