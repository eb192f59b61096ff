"""Gated DeltaNet: linear attention, which keeps a recurrent state in place of keys and values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import Weight
from farspan.kernels.recurrent import STATE_DTYPE, DeltaRuleSpec, DeltaRuleWeights, StateCache
from farspan.kernels.shapes import DeltaRuleShape, Shape
from farspan.kernels.specs import PAGE_SIZE
from farspan.kv_store.cache_spec import AnyCacheSpec, BoundedSpec
from farspan.model_worker.layers.base import (
    UNQUANTIZED,
    Cost,
    Formats,
    Loader,
    Role,
    TensorEntry,
    TensorSlice,
    TensorTable,
    vector,
)
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache, CachedLayer
from farspan.model_worker.layers.linear import Linear, RowParallelLinear
from farspan.model_worker.layers.self_attention import SelfAttention
from farspan.model_worker.layers.sharding import Shard, Split

_PASSES_OVER_STATE = 4  # for each token: the decay, the prediction, the update and the result


class DeltaRule(CachedLayer):
    """The convolution, the gated delta rule and the gated norm. A rank has some key heads, with their value heads."""

    def __init__(self, name: str, whole: DeltaRuleSpec, eps: float, shard: Shard) -> None:
        self.key_heads = shard.split(whole.num_key_heads, f"the {whole.num_key_heads} linear attention heads")
        self.value_heads = self.key_heads.times(whole.num_value_heads // whole.num_key_heads)
        self.spec = replace(whole, num_key_heads=len(self.key_heads.own), num_value_heads=len(self.value_heads.own))
        keys, self.values = self.key_heads.times(whole.key_dim), self.value_heads.times(whole.value_dim)
        self.conv_rows = _rows_of_each([keys, keys, self.values])
        self._eps = eps
        self._table = {
            f"{name}.conv1d.weight": TensorEntry(
                (whole.conv_channels, 1, whole.conv_width), Role.NORM, slice=self.conv_rows
            ),
            f"{name}.A_log": vector(self.value_heads),
            f"{name}.dt_bias": vector(self.value_heads),
            f"{name}.norm.weight": TensorEntry((whole.value_dim,), Role.NORM),
        }

    def tensors(self) -> TensorTable:
        return self._table

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        yield DeltaRuleShape(self.spec)

    def cache_specs(self) -> list[AnyCacheSpec]:
        size = self.spec.state_values * STATE_DTYPE.itemsize
        return [BoundedSpec(lookback=1, state_bytes=size, values_per_draft=sum(self.spec.projection_widths))]

    def cost(self) -> Cost:
        return Cost(multiplications=_PASSES_OVER_STATE * self.spec.state_values)

    def load(self, loader: Loader) -> None:
        self._ops = loader.ops
        conv, log_rate, dt_bias, norm = map(loader.read_float32, self._table)
        rate = log_rate.double().exp().float()  # rounded from float64, and so the same on every processor
        self.weights = DeltaRuleWeights(conv[:, 0].T.contiguous(), rate, dt_bias, norm, self._eps)

    def new_cache(self, num_pages: int, max_drafts: int = 0) -> StateCache:
        return self._ops.new_state_cache(self.spec, num_pages, max_drafts)

    def __call__(self, projected: Tensor, metadata: AttentionMetadata, cache: Cache) -> Tensor:
        """Advance the states over every token, and return the outputs' results: [outputs, value heads * value_dim]."""
        assert isinstance(cache, StateCache) and metadata.num_drafts is not None
        results = self._ops.gated_delta_rule(
            projected, self.spec, self.weights, metadata.batch, metadata.num_drafts, cache
        )
        return metadata.select_outputs(results)

    def accept_drafts(self, positions: Tensor, metadata: AttentionMetadata, cache: Cache) -> None:
        assert isinstance(cache, StateCache)
        pages = metadata.placement.slots // PAGE_SIZE
        self(cache.drafts[pages, positions % cache.drafts.shape[1]], metadata, cache)


class _GroupedByHead(Linear):
    """Fused projections whose rows are stored a key head at a time. They are loaded a projection at a time."""

    def __init__(self, matrices: TensorTable, widths: Sequence[Sequence[int]], num_heads: int) -> None:
        super().__init__(matrices)
        self._widths, self._num_heads = dict(zip(matrices, widths, strict=True)), num_heads

    def load(self, loader: Loader) -> None:
        def read(name: str) -> Weight:
            rows = torch.arange(sum(widths := self._widths[name]), device=loader.ops.device).view(self._num_heads, -1)
            parts = rows.tensor_split(list(accumulate(width // self._num_heads for width in widths))[:-1], dim=1)
            return loader.read(name)[torch.cat([part.flatten() for part in parts])]

        super().load(replace(loader, read=read))


def gated_delta_net(
    name: str, hidden_size: int, whole: DeltaRuleSpec, eps: float, shard: Shard, grouped_by_head: bool
) -> SelfAttention:
    """The layer with its projections. Those for b and a set the decay, so `--quantization` leaves them alone."""
    rule = DeltaRule(name, whole, eps, shard)

    def matrix(key: str, rows: int, cut: TensorSlice, pack: str = "") -> TensorTable:
        return {f"{name}.in_proj_{key}.weight": TensorEntry((rows, hidden_size), pack=pack, slice=cut)}

    def by_head(key: str, rows: int, pack: str = "") -> TensorTable:
        return matrix(key, rows, TensorSlice(0, rule.key_heads.times(rows // whole.num_key_heads).own), pack)

    pack, widths, own_widths = f"{name}.in_proj", whole.projection_widths, rule.spec.projection_widths
    in_proj: Linear
    if grouped_by_head:
        table = by_head("qkvz", sum(widths[:4]), pack) | by_head("ba", sum(widths[4:]))
        in_proj = _GroupedByHead(table, [own_widths[:4], own_widths[4:]], rule.spec.num_key_heads)
    else:
        table = matrix("qkv", whole.conv_channels, rule.conv_rows, pack) | by_head("z", widths[3], pack)
        in_proj = Linear(table | by_head("b", widths[4]) | by_head("a", widths[5]))
    return SelfAttention(rule, in_proj, RowParallelLinear(f"{name}.out_proj", rule.values, hidden_size))


def _rows_of_each(parts: Sequence[Split]) -> TensorSlice:
    """A rank's rows of matrices that lie one below the other."""
    starts = accumulate((part.whole for part in parts), initial=0)
    first, *rest = (range(start + it.own.start, start + it.own.stop) for start, it in zip(starts, parts, strict=False))
    return TensorSlice(0, first, also=tuple(rest))
