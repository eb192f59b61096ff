"""Causal attention in plain torch. Pages are [page, head, token, channel]."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache, cdiv

_ROWS_AT_ONCE = 128  # keeps the score matrix small


@dataclass(frozen=True, slots=True)
class QueryRun:
    """Consecutive queries of one sequence, and the pages that they may see."""

    rows: slice
    positions: Tensor  # [queries]
    pages: Tensor
    length: int
    first: int = 0  # the position at which `pages` begin

    def gather(self, paged: Tensor) -> Tensor:
        """The cached tokens as [head, length, channel]."""
        return paged[self.pages].transpose(0, 1).flatten(1, 2)[:, : self.length - self.first].double()

    def causal_mask(self, window: int | None = None) -> Tensor:
        """[queries, length], true where the query may see the token."""
        distances = self.positions[:, None] - torch.arange(self.first, self.length, device=self.pages.device)
        return (distances >= 0) & (distances < (window or self.length))


def query_runs(batch: AttentionBatch, window: int | None = None) -> Iterator[QueryRun]:
    starts = batch.query_starts.tolist()
    for table, seq_len, start, end in zip(
        batch.block_tables, batch.seq_lens.tolist(), starts, starts[1:], strict=False
    ):
        for first in range(start, end, _ROWS_AT_ONCE):
            last = min(first + _ROWS_AT_ONCE, end)
            length = seq_len - (end - last)
            positions = torch.arange(length - (last - first), length, device=table.device)
            block = max(0, int(positions[0]) + 1 - (window or length)) // PAGE_SIZE
            pages = table[block : cdiv(length, PAGE_SIZE)].long()
            yield QueryRun(slice(first, last), positions, pages, length, block * PAGE_SIZE)


def attend(
    queries: Tensor, visible: Tensor, run: QueryRun, spec: AttentionSpec, cache: LayerCache, sinks: Tensor | None = None
) -> Tensor:
    """Softmax attention of `run` over the tokens marked in `visible` [queries, kv_heads or 1, length]."""
    grouped = queries[run.rows].double().unflatten(1, (spec.num_kv_heads, spec.group_size))
    scores = torch.einsum("qhgc,htc->qhgt", grouped, run.gather(cache.keys)) * spec.scale
    scores = scores.masked_fill(~visible[:, :, None], -torch.inf)
    weights = scores.softmax(dim=-1)
    if sinks is not None:
        weights *= (scores.logsumexp(dim=-1) - sinks.view(grouped.shape[1:3])).sigmoid()[..., None]
    return torch.einsum("qhgt,htc->qhgc", weights, run.gather(cache.values)).flatten(1)


def attention(
    queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache, sinks: Tensor | None = None
) -> Tensor:
    out = queries.new_empty(len(queries), spec.num_heads * spec.value_dim)
    for run in query_runs(batch, spec.window):
        out[run.rows] = attend(queries, run.causal_mask(spec.window)[:, None], run, spec, cache, sinks)
    return out
