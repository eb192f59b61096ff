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

    def gather(self, paged: Tensor) -> Tensor:
        """The cached tokens as [head, length, channel]."""
        return paged[self.pages].transpose(0, 1).flatten(1, 2)[:, : self.length].double()

    def causal_mask(self) -> Tensor:
        """[queries, length], true where the query may see the token."""
        return torch.arange(self.length, device=self.pages.device) <= self.positions[:, None]


def query_runs(batch: AttentionBatch) -> Iterator[QueryRun]:
    starts = batch.query_starts.tolist()
    for table, seq_len, start, end in zip(
        batch.block_tables, batch.seq_lens.tolist(), starts, starts[1:], strict=False
    ):
        for first in range(start, end, _ROWS_AT_ONCE):
            last = min(first + _ROWS_AT_ONCE, end)
            length = seq_len - (end - last)
            positions = torch.arange(length - (last - first), length, device=table.device)
            yield QueryRun(slice(first, last), positions, table[: cdiv(length, PAGE_SIZE)].long(), length)


def attend(queries: Tensor, visible: Tensor, run: QueryRun, spec: AttentionSpec, cache: LayerCache) -> Tensor:
    """Softmax attention of `run` over the tokens marked in `visible` [queries, kv_heads or 1, length]."""
    grouped = queries[run.rows].double().unflatten(1, (spec.num_kv_heads, spec.group_size))
    scores = torch.einsum("qhgc,htc->qhgt", grouped, run.gather(cache.keys)) * spec.scale
    weights = scores.masked_fill(~visible[:, :, None], -torch.inf).softmax(dim=-1)
    return torch.einsum("qhgt,htc->qhgc", weights, run.gather(cache.values)).flatten(1)


def attention(queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    out = torch.empty_like(queries).flatten(1)
    for run in query_runs(batch):
        out[run.rows] = attend(queries, run.causal_mask()[:, None], run, spec, cache)
    return out
