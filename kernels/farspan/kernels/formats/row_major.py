"""Storage for the back ends that read weights as checkpoints hold them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import QuantizedMatrix, Weight, WeightFormat, format_of
from farspan.kernels.formats.quantize import quantize
from farspan.kernels.interface import ExpertBiases, PackedExperts, PackedLinear
from farspan.kernels.platforms import platform_of
from farspan.kernels.recurrent import DeltaRuleSpec, StateCache, new_state_cache
from farspan.kernels.specs import PAGE_SIZE, AttentionSpec, LayerCache, checked_cache_dtype


@dataclass(frozen=True, slots=True)
class RowMajorSizes:
    """The `WeightSizes` of matrices that have no padding."""

    dtype: torch.dtype

    def matrix_bytes(
        self, outputs: int, inputs: int, form: WeightFormat | None = None, dtype: torch.dtype | None = None
    ) -> int:
        return outputs * (form.row_bytes(inputs) if form else inputs * (dtype or self.dtype).itemsize)


@dataclass(frozen=True, slots=True)
class RowMajorLinear(PackedLinear):
    data: Weight

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True, slots=True)
class RowMajorExperts(PackedExperts):
    gate_up: Weight  # [count, 2 * width, hidden]
    down: Weight  # [count, hidden, width]

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes


def matrix_of(weight: PackedLinear) -> Weight:
    assert isinstance(weight, RowMajorLinear)
    return weight.data


def stacks_of(experts: PackedExperts) -> tuple[Weight, Weight]:
    """Gate and up, and down."""
    assert isinstance(experts, RowMajorExperts)
    return experts.gate_up, experts.down


class RowMajorStorage:
    """Row-major storage: weights are [out, in], gate rows before up rows; pages are [page, head, token, channel]."""

    activation_dtype: torch.dtype

    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.platform = platform_of(device)
        self.layouts = RowMajorSizes(dtype)
        self.cache_dtype = checked_cache_dtype(dtype, cache_dtype)

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def quantize(self, weight: Tensor, form: WeightFormat) -> QuantizedMatrix:
        return quantize(weight.to(self.device), form)

    def pack_linear(self, weight: Weight, dtype: torch.dtype | None = None, bias: Tensor | None = None) -> PackedLinear:
        data = self._matrices(weight.shape, format_of(weight), dtype)
        _copy(weight, data)
        return RowMajorLinear(weight.shape[0], weight.shape[1], format_of(weight), data, bias=bias)

    def new_experts(
        self,
        count: int,
        hidden_size: int,
        width: int,
        gate_up_format: WeightFormat | None = None,
        down_format: WeightFormat | None = None,
        biases: ExpertBiases | None = None,
    ) -> PackedExperts:
        gate_up = self._matrices((count, 2 * width, hidden_size), gate_up_format)
        down = self._matrices((count, hidden_size, width), down_format)
        return RowMajorExperts(count, hidden_size, width, gate_up_format, down_format, gate_up, down, biases=biases)

    def set_expert(self, experts: PackedExperts, index: int, gate: Weight, up: Weight, down: Weight) -> None:
        experts.check_fits(gate, up, down)
        gate_ups, downs = stacks_of(experts)
        _copy(gate, gate_ups[index, : experts.width])
        _copy(up, gate_ups[index, experts.width :])
        _copy(down, downs[index])

    def new_cache(self, spec: AttentionSpec, num_pages: int, num_index_pages: int | None = None) -> LayerCache:
        def pages(heads: int, head_dim: int, count: int | None = None) -> Tensor:
            return self._empty((num_pages if count is None else count, heads, PAGE_SIZE, head_dim), self.cache_dtype)

        keys, values = pages(spec.num_kv_heads, spec.head_dim), pages(spec.num_kv_heads, spec.value_dim)
        return LayerCache(keys, values, pages(1, spec.indexer.head_dim, num_index_pages) if spec.indexer else None)

    def new_state_cache(self, spec: DeltaRuleSpec, num_pages: int, max_drafts: int = 0) -> StateCache:
        return new_state_cache(spec, num_pages, max_drafts, self.activation_dtype, self.device)

    def _matrices(self, shape: Sequence[int], form: WeightFormat | None, dtype: torch.dtype | None = None) -> Weight:
        if form:
            return QuantizedMatrix.empty(form, shape, self.device)
        return self._empty(tuple(shape), dtype or self.dtype)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _copy(source: Weight, target: Weight) -> None:
    target.copy_(source)  # type: ignore[arg-type]  # they have one format
