"""Dense and sparse attention: everything between a layer's fused input projection and its output projection."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.kernels.shapes import AttentionShape, Shape
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, HeadNorms, LayerCache, TokenPlacement
from farspan.kv_store.cache_spec import AnyCacheSpec, BoundedSpec, CacheSpec
from farspan.model_worker.layers.base import UNQUANTIZED, Cost, Formats, Loader, TensorTable, vector
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache, CachedLayer
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.sharding import Shard, Split

HeadNormFactory = Callable[[str, int], RMSNorm]
"""Makes the norm of each head of one projection, given that projection's key and the head's width."""


class CacheOps(Protocol):
    """The ops that touch a layer's cache. Offloading puts its own in place of the back end's."""

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache: ...

    def rope_and_cache(
        self,
        projected: Tensor,
        spec: AttentionSpec,
        norms: HeadNorms | None,
        placement: TokenPlacement,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor | None]: ...

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor: ...

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor: ...


class Attention(CachedLayer):
    """Causal attention over the paged cache, with rotary embeddings. A rank has some of the heads."""

    def __init__(
        self,
        whole: AttentionSpec,
        shard: Shard,
        head_norm: HeadNormFactory | None = None,
        value_norm: bool = False,
        sinks: str | None = None,
    ) -> None:
        """`value_norm` has no weight, and needs a `head_norm`. `sinks` is the name of their tensor."""
        heads = shard.split(whole.num_heads, f"the {whole.num_heads} attention heads")
        kv_heads = shard.split_kv_heads(whole.num_kv_heads)
        self.spec = replace(whole, num_heads=len(heads.own), num_kv_heads=len(kv_heads.own))
        self.output_channels = heads.times(whole.value_dim)
        self.projections = {
            "q": heads.times(whole.head_dim),
            "k": kv_heads.times(whole.head_dim),
        }  # its input, in order
        if not whole.values_from_keys:
            self.projections["v"] = kv_heads.times(whole.value_dim)
        normed = {"q": whole.head_dim, "k": whole.head_dim}
        if indexer := whole.indexer:
            self.projections |= {
                "index_q": kv_heads.times(indexer.head_dim),
                "index_k": Split.unsplit(indexer.head_dim),
            }
            normed |= {"index_q": indexer.head_dim, "index_k": indexer.head_dim}
        self.head_norms = [head_norm(key, width) for key, width in normed.items()] if head_norm else []
        self._has_value_norm = value_norm
        self._sinks_table = {sinks: vector(heads)} if sinks else {}

    def tensors(self) -> TensorTable:
        return super().tensors() | self._sinks_table

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        yield AttentionShape(self.spec, bool(self.head_norms), self._has_value_norm, bool(self._sinks_table))

    def cache_specs(self) -> list[AnyCacheSpec]:
        values, window = self.spec.cached_values_per_token, self.spec.window
        return [CacheSpec(values) if window is None else BoundedSpec(window - 1, values)]

    def cost(self) -> Cost:
        spec = self.spec
        products, reads = spec.num_heads * (spec.head_dim + spec.value_dim), spec.cached_values_per_token
        if spec.window is not None:
            return Cost(multiplications=products * spec.window)
        return Cost(multiplications_per_position=products, cache_reads_per_position=reads)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._ops: Ops = loader.ops
        self.cache_ops: CacheOps = loader.ops
        norms = self.head_norms
        self._norms = HeadNorms(norms[0].eps, *(norm.weight for norm in norms)) if norms else None
        if self._norms and self._has_value_norm:
            self._norms = replace(self._norms, value=torch.ones(self.spec.value_dim, device=loader.ops.device))
        self._sinks = next(map(loader.read_float32, self._sinks_table), None)

    def new_cache(self, num_pages: int, max_drafts: int = 0) -> LayerCache:
        return self.cache_ops.new_cache(self.spec, num_pages)

    def __call__(self, projected: Tensor, metadata: AttentionMetadata, cache: Cache) -> Tensor:
        """Cache every token's keys and values, and attend for the outputs: [outputs, heads * value_dim]."""
        assert isinstance(cache, LayerCache)
        both = self.cache_ops.rope_and_cache(projected, self.spec, self._norms, self._placement(metadata), cache)
        queries = [metadata.select_outputs(it) for it in both if it is not None]
        if len(queries[0]) == 0:
            return queries[0].new_empty(0, len(self.output_channels.own))
        return self._attend(queries, metadata, cache)

    def _placement(self, metadata: AttentionMetadata) -> TokenPlacement:
        return metadata.placement

    def _attend(self, queries: list[Tensor], metadata: AttentionMetadata, cache: LayerCache) -> Tensor:
        return self._ops.attention(queries[0], self.spec, metadata.output_batch, cache, self._sinks)


class SparseAttention(Attention):
    """MiniMax Sparse Attention: an indexer picks the blocks that each query attends to."""

    def cache_specs(self) -> list[AnyCacheSpec]:
        return [CacheSpec(self.spec.cached_values_per_token, 2 * self.spec.num_kv_heads * self.spec.head_dim)]

    def cost(self) -> Cost:
        indexer = self.spec.indexer
        assert indexer is not None
        return Cost(
            multiplications=2 * len(self.output_channels.own) * indexer.top_k * PAGE_SIZE,
            multiplications_per_position=self.spec.num_kv_heads * indexer.head_dim,
            cache_reads_per_position=indexer.head_dim,
        )

    def _attend(self, queries: list[Tensor], metadata: AttentionMetadata, cache: LayerCache) -> Tensor:
        (main_queries, index_queries), batch = queries, metadata.output_batch
        blocks = self.cache_ops.select_blocks(index_queries, self.spec, batch, cache)
        return self.cache_ops.sparse_attention(main_queries, blocks, self.spec, batch, cache)
