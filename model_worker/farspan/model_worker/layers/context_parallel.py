"""Attention under context parallelism: ranks that would cache the same keys each keep and read a part of the blocks.

Which rank has a block follows from the block's position, and the parts are merged in the ranks' order, so results are
batch-invariant. What the ranks exchange for a token does not depend on the length of its context.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from farspan.kernels.candidates import merge_candidates
from farspan.kernels.shapes import AttentionShape, Shape
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache, TokenPlacement, cdiv
from farspan.kv_store.cache_spec import AnyCacheSpec, CacheSpec
from farspan.model_worker.layers.attention import Attention, HeadNormFactory, SparseAttention
from farspan.model_worker.layers.base import UNQUANTIZED, Formats, Loader
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.sharding import ALL_BLOCKS, BlockSplit, Shard, Split


@dataclass(frozen=True, slots=True)
class SplitCache(LayerCache):
    """A layer's cache that has only some of the pool's pages."""

    blocks: BlockSplit = ALL_BLOCKS
    index_blocks: BlockSplit = ALL_BLOCKS


class ContextParallelAttention(Attention):
    """The ranks that have one KV head gather their queries, attend to their own blocks, and exchange the results."""

    def __init__(
        self,
        whole: AttentionSpec,
        shard: Shard,
        head_norm: HeadNormFactory | None = None,
        value_norm: bool = False,
        sinks: str | None = None,
    ) -> None:
        super().__init__(whole, shard, head_norm, value_norm, sinks)
        self._blocks, self._index_blocks = shard.split_blocks(whole.num_kv_heads), ALL_BLOCKS
        if indexer := whole.indexer:
            self._index_blocks = shard.split_index_blocks()
            self.spec = replace(self.spec, indexer=replace(indexer, num_heads=whole.num_kv_heads))
            self.projections["index_q"] = Split.unsplit(whole.num_kv_heads * indexer.head_dim)
        self._group_spec = replace(self.spec, num_heads=self._blocks.stride * self.spec.num_heads)

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        (shape,) = super().shapes(formats)
        assert isinstance(shape, AttentionShape)
        yield replace(shape, stride=self._blocks.stride, index_stride=self._index_blocks.stride)

    def cache_specs(self) -> list[AnyCacheSpec]:
        return [CacheSpec(self.spec.cached_values_per_token, stride=self._blocks.stride)]

    def load(self, loader: Loader) -> None:
        super().load(loader)
        assert loader.collectives is not None
        self._all_ranks = loader.collectives
        if self._blocks != ALL_BLOCKS:
            self._same_head = loader.collectives.neighbours(self._blocks.stride)

    def new_cache(self, num_pages: int, max_drafts: int = 0) -> LayerCache:
        splits = self._blocks, self._index_blocks
        own = self._ops.new_cache(self.spec, *(cdiv(num_pages, split.stride) for split in splits))
        return SplitCache(own.keys, own.values, own.index_keys, *splits)

    def _placement(self, metadata: AttentionMetadata) -> TokenPlacement:
        return replace(metadata.placement, slots=metadata.derive(_own_slots, self._blocks))

    def _attend(self, queries: list[Tensor], metadata: AttentionMetadata, cache: LayerCache) -> Tensor:
        return self._attend_together(queries[0], metadata, cache)

    def _attend_together(
        self, queries: Tensor, metadata: AttentionMetadata, cache: LayerCache, selection: Tensor | None = None
    ) -> Tensor:
        group, batch = self._same_head, metadata.derive(_own_batch, self._blocks)
        gathered = group.all_gather(queries).transpose(0, 1).flatten(1, 2).contiguous()
        partials = self._ops.partial_attention(gathered, self._group_spec, batch, cache, selection)
        by_rank = partials.view(len(queries), group.size, self.spec.num_heads, -1).transpose(0, 1)
        return self._ops.merge_attention(group.all_to_all(by_rank), self._sinks)


class ContextParallelSparseAttention(ContextParallelAttention, SparseAttention):
    """Every rank also scores every index head on its own index keys, and sends each head's ranks its best blocks."""

    def cache_specs(self) -> list[AnyCacheSpec]:
        values = 2 * self.spec.num_kv_heads * self.spec.head_dim
        index_keys = CacheSpec(self.spec.cached_values_per_token - values, stride=self._index_blocks.stride)
        return [CacheSpec(values, values, self._blocks.stride), index_keys]

    def _placement(self, metadata: AttentionMetadata) -> TokenPlacement:
        return replace(super()._placement(metadata), index_slots=metadata.derive(_own_slots, self._index_blocks))

    def _attend(self, queries: list[Tensor], metadata: AttentionMetadata, cache: LayerCache) -> Tensor:
        main_queries, index_queries = queries
        selection = self._select_blocks(index_queries, metadata.derive(_own_batch, self._index_blocks), cache)
        if self._blocks == ALL_BLOCKS:  # no other rank has its KV heads
            return self._ops.sparse_attention(main_queries, selection, self.spec, metadata.output_batch, cache)
        return self._attend_together(main_queries, metadata, cache, selection)

    def _select_blocks(self, index_queries: Tensor, batch: AttentionBatch, cache: LayerCache) -> Tensor:
        candidates = self._ops.block_candidates(index_queries, self.spec, batch, cache)
        by_heads = candidates.view(len(candidates), -1, self.spec.num_kv_heads, candidates.shape[2]).transpose(0, 1)
        by_rank = by_heads[:, None].expand(-1, self._all_ranks.size // len(by_heads), -1, -1, -1).flatten(0, 1)
        return merge_candidates(self._all_ranks.all_to_all(by_rank))


def attention_class(spec: AttentionSpec, shard: Shard) -> type[Attention]:
    """The layer for a rank's part of `spec`. Sliding windows are short, and stay whole."""
    if spec.indexer:
        return SparseAttention if shard.split_index_blocks() == ALL_BLOCKS else ContextParallelSparseAttention
    is_whole = spec.window is not None or shard.split_blocks(spec.num_kv_heads) == ALL_BLOCKS
    return Attention if is_whole else ContextParallelAttention


def _own_slots(metadata: AttentionMetadata, split: BlockSplit) -> Tensor:
    slots = metadata.placement.slots
    pages = slots // PAGE_SIZE
    is_own = (slots >= 0) & (pages % split.stride == split.offset)
    return torch.where(is_own, pages // split.stride * PAGE_SIZE + slots % PAGE_SIZE, -1)


def _own_batch(metadata: AttentionMetadata, split: BlockSplit) -> AttentionBatch:
    batch = metadata.output_batch
    first = min(split.offset, batch.block_tables.shape[1] - 1)  # a table has an entry, even if it is never read
    tables = (batch.block_tables[:, first :: split.stride] // split.stride).contiguous()
    return replace(batch, block_tables=tables, stride=split.stride, offset=split.offset)
