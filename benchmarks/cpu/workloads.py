"""Calls to the CPU kernels on random data, with the arithmetic and memory traffic that each must at least do."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.harness.limits import best_seconds
from benchmarks.harness.roofline import in_pairs
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.specs import PAGE_SIZE, Activation, AttentionBatch, AttentionSpec, IndexerSpec, LayerCache

GRANITE = AttentionSpec(16, 8, 64, 64, 1 / 64)
M3 = AttentionSpec(64, 4, 128, 64, 128**-0.5, IndexerSpec(128, 16))
M3_GROUP = AttentionSpec(16, 1, 128, 64, 128**-0.5, IndexerSpec(128, 16))
_COLD_BYTES = 512 << 20  # copies of weights and caches are taken in turn, so that each comes from memory


@dataclass(frozen=True, slots=True)
class Work:
    """Calls that each do the same job on their own data."""

    calls: list[Callable[[], object]]
    flop: float
    bytes: float
    pairs: bool = True  # whether it multiplies 16-bit pairs, if the instruction set does

    def seconds(self, budget_s: float) -> float:
        """For one call, timed in groups that are long enough to include the thread pool's variation."""
        calls = itertools.cycle(self.calls)
        next(calls)()
        group = max(1, int(0.005 / best_seconds(lambda: next(calls)(), 0.0)))

        def run_group() -> None:
            for call in itertools.islice(calls, group):
                call()

        return best_seconds(run_group, budget_s) / group


def _copies(size: int) -> range:
    return range(-(-_COLD_BYTES // size))


def linear(ops: CpuOps, rows: int, depth: int, columns: int) -> Work:
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth).to(ops.dtype)
    calls: list[Callable[[], object]] = [
        partial(ops.linear, x, ops.pack_linear(weight)) for _ in _copies(weight.nbytes)
    ]
    return Work(calls, 2 * rows * weight.numel(), weight.nbytes)


def granite_moe(ops: CpuOps, tokens: int) -> Work:
    count, top_k, hidden, width = 32, 8, 1024, 512
    x, weight = torch.randn(tokens, hidden), (torch.randn(width, hidden) / 32).to(ops.dtype)
    ids, down = torch.rand(tokens, count).topk(top_k).indices.int(), weight.T.contiguous()
    calls: list[Callable[[], object]] = []
    stacks = [ops.new_experts(count, hidden, width) for _ in _copies(3 * count * weight.nbytes)]
    for experts, index in itertools.product(stacks, range(count)):
        ops.set_expert(experts, index, weight, weight, down)
    for shift, experts in itertools.product(range(count), stacks):
        calls.append(partial(ops.moe, x, experts, (ids + 5 * shift) % count, torch.rand(tokens, top_k), Activation()))
    return Work(calls, 6 * tokens * top_k * weight.numel(), 3 * len(ids.unique()) * weight.nbytes)


def random_cache(ops: CpuOps, spec: AttentionSpec, pages: int) -> LayerCache:
    cache = ops.new_cache(spec, pages)
    for tensor in (cache.keys, cache.values, cache.index_keys):
        if tensor is not None:
            noise = torch.randn(tensor[0].numel() * 65).to(ops.dtype)
            for page, start in zip(
                tensor, torch.randint(len(noise) - tensor[0].numel(), (pages,)).tolist(), strict=True
            ):
                page.view(-1).copy_(noise[start : start + page.numel()])
    return cache


@dataclass(frozen=True, slots=True)
class Step:
    """The last `queries` tokens of `sequences` sequences of one length, in one attention layer."""

    ops: CpuOps
    spec: AttentionSpec
    length: int
    queries: int
    sequences: int = 1
    cache: LayerCache | None = None  # by default a fresh one, too large for the processor's caches

    def attention(self) -> Work:
        cache, batches = self._cache_and_batches()
        q = self._random(self.spec.num_heads, self.spec.head_dim)
        calls: list[Callable[[], object]] = [partial(self.ops.attention, q, self.spec, b, cache) for b in batches]
        size = 2 * self.sequences * self.length * self.spec.num_kv_heads * self.spec.head_dim * self.ops.dtype.itemsize
        return Work(calls, 4 * q.numel() * self._mean_visible, size, in_pairs(self.ops.page_format(self.spec).keys))

    def selection(self) -> Work:
        assert self.spec.indexer is not None
        cache, batches = self._cache_and_batches()
        q = self._random(self.spec.num_kv_heads, self.spec.indexer.head_dim)
        calls: list[Callable[[], object]] = [partial(self.ops.select_blocks, q, self.spec, b, cache) for b in batches]
        scored = self._mean_visible - PAGE_SIZE / 2  # a query's own block is selected without scoring
        size = self.sequences * scored * q.shape[2] * self.ops.dtype.itemsize
        return Work(calls, 2 * q.numel() * scored, size, in_pairs(self.ops.index_format(self.spec).keys))

    def sparse_attention(self) -> Work:
        assert self.spec.indexer is not None
        cache, batches = self._cache_and_batches()
        q, top_k = self._random(self.spec.num_heads, self.spec.head_dim), self.spec.indexer.top_k
        own = (torch.arange(self.length - self.queries, self.length) // PAGE_SIZE).repeat(self.sequences)[:, None, None]
        chance = torch.rand(len(q), self.spec.num_kv_heads, self.length // PAGE_SIZE)
        chance = chance.masked_fill(torch.arange(chance.shape[2]) > own, -1).masked_fill(
            torch.arange(chance.shape[2]) == own, 1
        )
        blocks = chance.topk(top_k).indices.sort().values.int()
        calls: list[Callable[[], object]] = [
            partial(self.ops.sparse_attention, q, blocks, self.spec, batch, cache) for batch in batches
        ]
        visible = (top_k - 1) * PAGE_SIZE + (torch.arange(-self.queries, 0) % PAGE_SIZE + 1.0).mean().item()
        read = min(self.length, self.queries * top_k * PAGE_SIZE) * self.sequences * self.spec.num_kv_heads
        size = 2 * read * self.spec.head_dim * self.ops.dtype.itemsize
        return Work(calls, 4 * q.numel() * visible, size, in_pairs(self.ops.page_format(self.spec).keys))

    @property
    def _mean_visible(self) -> float:
        return self.length - (self.queries - 1) / 2

    def _random(self, heads: int, head_dim: int) -> torch.Tensor:
        return torch.randn(self.sequences * self.queries, heads, head_dim)

    def _cache_and_batches(self) -> tuple[LayerCache, list[AttentionBatch]]:
        width = -(-self.length // PAGE_SIZE)
        page_bytes = PAGE_SIZE * self.spec.cached_values_per_token * self.ops.dtype.itemsize
        cache = self.cache or random_cache(self.ops, self.spec, max(self.sequences * width, _COLD_BYTES // page_bytes))
        copies = len(cache.keys) // (self.sequences * width)
        tables = torch.arange(copies * self.sequences * width, dtype=torch.int32).view(copies, self.sequences, width)
        starts = torch.arange(self.sequences + 1, dtype=torch.int32) * self.queries
        lengths = torch.full((self.sequences,), self.length, dtype=torch.int32)
        return cache, [AttentionBatch(starts, lengths, table, self.queries, self.length) for table in tables]
