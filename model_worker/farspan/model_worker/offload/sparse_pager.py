"""Sparse layers whose keys and values are in slots, on kernels that know only pages.

Index keys keep the pool's page numbers. For the rest, the host reads what a step writes and selects, gives those pages
slots, and hands the kernels a block table of slots.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, HeadNorms, LayerCache, TokenPlacement
from farspan.kernels.transfer import upload
from farspan.model_worker.layers.attention import SparseAttention
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.offload.pages import rows_of
from farspan.model_worker.offload.resident_pool import Ints, ResidentPool

_WRITES_AT_ONCE = 64  # pages
_QUERIES_IN_WAVES = 8192  # each keeps its partial results until the last wave


@runtime_checkable
class WaveOps(Protocol):
    """A back end that can attend to a selection in parts, with the bits of the whole."""

    def sparse_attention_in_waves(
        self, queries: Tensor, waves: Iterable[Tensor], spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class _Write:
    """Some of a step's tokens. The op writes index keys at the same numbers as keys, so they pass through a scratch."""

    tokens: slice
    pages: Ints  # distinct; page i is in the scratch's page i
    device_pages: Tensor
    placement: TokenPlacement  # in the scratch


@dataclass(frozen=True, slots=True)
class _HostBatch:
    query_starts: Ints
    seq_lens: Ints
    tables: Ints

    def runs(self) -> Iterator[tuple[int, slice, int]]:
        """Each sequence's queries, in runs of a bounded length: its row, the run, and its length at the run's end."""
        for row, (first, end) in enumerate(pairwise(self.query_starts.tolist())):
            for start, stop in pairwise([*range(first, end, _QUERIES_IN_WAVES), end]):
                yield row, slice(start, stop), int(self.seq_lens[row]) - (end - stop)


class SparsePager:
    """Takes over the caches of a model's sparse layers, and keeps a fraction of their keys and values in slots."""

    def __init__(self, model: CausalLM, num_pages: int, resident_fraction: float) -> None:
        sparse = [layer.attention for layer in model.layers if isinstance(layer.attention, SparseAttention)]
        (spec,) = {attention.spec for attention in sparse}
        assert spec.indexer is not None
        self.ops, self.spec = model.ops, spec
        num_slots = max(math.floor(resident_fraction * num_pages * len(sparse)), spec.num_kv_heads * spec.indexer.top_k)
        self.slots = ResidentPool(
            self.ops.new_cache(replace(spec, indexer=None), 1 + num_slots), len(sparse), num_pages
        )
        self._scratch = self.ops.new_cache(spec, min(_WRITES_AT_ONCE, num_slots))
        assert self._scratch.index_keys is not None
        self._scratch_words = [
            _words(it) for it in (self._scratch.keys, self._scratch.values, self._scratch.index_keys)
        ]
        self._slot_words = _words(self.slots.cache.keys), _words(self.slots.cache.values)
        self._writes: tuple[TokenPlacement | None, list[_Write]] = None, []  # every layer is given the same object
        self._batch: tuple[AttentionBatch, _HostBatch] | None = None  # likewise
        for number, attention in enumerate(sparse):
            attention.cache_ops = _PagedLayer(self, self.ops, number)

    def warm_up(self) -> None:
        """Load the kernel for a selection that outnumbers the slots, which no warm-up step makes."""
        if isinstance(self.ops, WaveOps):
            spec, ints = self.spec, torch.tensor([0, 1], dtype=torch.int32, device=self.ops.device)
            queries = ints.new_zeros(1, spec.num_heads, spec.head_dim, dtype=self.ops.activation_dtype)
            batch, waves = (
                AttentionBatch(ints, ints[1:], ints[None, :1], 1, 1),
                [torch.zeros(1, spec.num_kv_heads, 1).int()],
            )
            self.ops.sparse_attention_in_waves(queries, waves, spec, batch, self.slots.cache)

    def write(
        self, layer: int, projected: Tensor, norms: HeadNorms | None, placement: TokenPlacement, index_keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self._writes[0] is not placement:
            self._writes = placement, list(self._plan_writes(placement))
        scratch, results, homes = self._scratch, [], (*self._slot_words, _words(index_keys))
        for write in self._writes[1]:
            slots = self._upload(self.slots.for_writing(layer, write.pages))
            copies = [words[: len(slots)] for words in self._scratch_words]
            moves = list(zip(homes, (slots, slots, write.device_pages), copies, strict=True))
            for home, places, copy in moves:
                torch.index_select(home, 0, places, out=copy)
            results.append(self.ops.rope_and_cache(projected[write.tokens], self.spec, norms, write.placement, scratch))
            for home, places, copy in moves:
                home.index_copy_(0, places, copy)
        queries, index_queries = zip(*results, strict=True)
        return _joined(queries), _joined(index_queries)

    def attend(self, layer: int, queries: Tensor, blocks: Tensor, batch: AttentionBatch) -> Tensor:
        if self._batch is None or self._batch[0] is not batch:
            self._batch = batch, _HostBatch(*map(_download, (batch.query_starts, batch.seq_lens, batch.block_tables)))
        host, chosen = self._batch[1], _download(blocks)
        rows = np.repeat(np.arange(len(host.seq_lens)), np.diff(host.query_starts))
        cells = np.unique((rows[:, None, None] * host.tables.shape[1] + chosen)[chosen >= 0])
        pages, places = np.unique(host.tables.ravel()[cells], return_inverse=True)
        if len(pages) > self.slots.capacity:
            parts = [
                self._attend_in_parts(layer, queries[it], blocks[it], chosen[it], host.tables[row], seq_len)
                for row, it, seq_len in host.runs()
            ]
            return _joined(parts)
        is_scan = batch.max_query_len > 1 and len(pages) * self.slots.num_layers > self.slots.capacity
        tables = batch.block_tables.new_zeros(host.tables.shape)
        self._fill(tables, cells, self.slots.for_reading(layer, pages, is_scan)[places])
        batch = replace(batch, block_tables=tables)
        return self.ops.sparse_attention(queries, blocks, self.spec, batch, self.slots.cache)

    def _attend_in_parts(
        self, layer: int, queries: Tensor, blocks: Tensor, chosen: Ints, pages: Ints, seq_len: int
    ) -> Tensor:
        """One sequence of a step whose selection outnumbers the slots."""
        table = torch.zeros((1, len(pages)), dtype=torch.int32, device=self.ops.device)
        selected, capacity, cache = np.unique(chosen[chosen >= 0]), self.slots.capacity, self.slots.cache

        def bring(some: Ints) -> None:
            distinct, places = np.unique(pages[some], return_inverse=True)
            self._fill(table.zero_(), some, self.slots.for_reading(layer, distinct, is_scan=True)[places])

        def batch_of(start: int, stop: int) -> AttentionBatch:
            length = seq_len - (len(queries) - stop)
            numbers = torch.tensor([0, stop - start, length], dtype=torch.int32, device=self.ops.device)
            return AttentionBatch(numbers[:2], numbers[2:], table, stop - start, length)

        def waves() -> Iterator[Tensor]:
            for some in np.array_split(selected, math.ceil(len(selected) / max(1, capacity // 2))):
                bring(some)
                yield torch.from_numpy(_between(chosen, some[0], some[-1]))

        if len(selected) > capacity and isinstance(self.ops, WaveOps):
            return self.ops.sparse_attention_in_waves(queries, waves(), self.spec, batch_of(0, len(queries)), cache)
        parts = []
        for start, stop, some in _runs_that_fit(chosen, capacity):
            bring(some)
            batch = batch_of(start, stop)
            parts.append(self.ops.sparse_attention(queries[start:stop], blocks[start:stop], self.spec, batch, cache))
        return _joined(parts)

    def _plan_writes(self, placement: TokenPlacement) -> Iterator[_Write]:
        pages, offsets = np.divmod(_download(placement.slots), PAGE_SIZE)
        for page in pages[offsets == 0].tolist():
            self.slots.clear(page)
        page_starts = np.flatnonzero(np.diff(pages, prepend=-1))
        for start, stop in pairwise([*page_starts[:: len(self._scratch.keys)].tolist(), len(pages)]):
            distinct, places = np.unique(pages[start:stop], return_inverse=True)
            inner = TokenPlacement(
                self._upload(places * PAGE_SIZE + offsets[start:stop]), placement.cos_sin[start:stop]
            )
            yield _Write(slice(start, stop), distinct, self._upload(distinct), inner)

    def _fill(self, tables: Tensor, cells: Ints, slots: Ints) -> None:
        tables.view(-1).index_copy_(0, self._upload(cells), self._upload(slots).int())

    def _upload(self, values: Ints) -> Tensor:
        return upload(values, self.ops.device)


@dataclass(frozen=True, slots=True)
class _PagedLayer:
    """One sparse layer's `CacheOps`. Its cache has the slots for keys and values."""

    pager: SparsePager
    ops: Ops
    number: int

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache:
        slimmest = replace(spec, num_heads=1, num_kv_heads=1, head_dim=16, rotary_dim=0)
        return replace(self.pager.slots.cache, index_keys=self.ops.new_cache(slimmest, num_pages).index_keys)

    def rope_and_cache(
        self,
        projected: Tensor,
        spec: AttentionSpec,
        norms: HeadNorms | None,
        placement: TokenPlacement,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor | None]:
        assert cache.index_keys is not None
        return self.pager.write(self.number, projected, norms, placement, cache.index_keys)

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        assert cache.index_keys is not None  # the op reads nothing else, but counts the pages by `keys`
        return self.ops.select_blocks(index_queries, spec, batch, replace(cache, keys=cache.index_keys))

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        return self.pager.attend(self.number, queries, blocks, batch)


def _between(chosen: Ints, first: int, last: int) -> NDArray[np.int32]:
    """Each sorted list of blocks, cut down to those from `first` to `last` and ending in -1."""
    ranks = ((chosen >= 0) & (chosen < first)).sum(axis=-1, keepdims=True)
    counts = ((chosen >= first) & (chosen <= last)).sum(axis=-1, keepdims=True)
    steps = np.arange(counts.max())
    picked = np.take_along_axis(chosen, np.minimum(ranks + steps, chosen.shape[-1] - 1), axis=-1)
    return np.where(steps < counts, picked, -1).astype(np.int32)


def _runs_that_fit(chosen: Ints, capacity: int) -> Iterator[tuple[int, int, Ints]]:
    """Cut the queries into runs that select at most `capacity` blocks. Gives each run, and its blocks."""
    start, count = 0, len(chosen)
    while start < len(chosen):
        ahead = chosen[start : start + 2 * count]  # looking at all that are left would be quadratic
        blocks, first_uses = np.unique(ahead, return_index=True)
        blocks, first_users = blocks[blocks >= 0], first_uses[blocks >= 0] // chosen[0].size
        count = int(np.sort(first_users)[capacity]) if len(blocks) > capacity else len(ahead)
        yield start, start + count, blocks[first_users < count]
        start += count


def _words(pages: Tensor) -> Tensor:
    return rows_of(pages).view(torch.int64)  # torch copies by the element


def _download(tensor: Tensor) -> Ints:
    return tensor.cpu().numpy().astype(np.int64)


def _joined(parts: Iterable[Tensor]) -> Tensor:
    first, *others = parts
    return torch.cat([first, *others]) if others else first
