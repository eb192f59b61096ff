"""Causal attention in plain torch. Pages are [page, head, token, channel]."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache

_ROWS_AT_ONCE = 128  # keeps the score matrix small


@dataclass(frozen=True, slots=True)
class QueryRun:
    """Consecutive queries of one sequence, and the pages that they may see."""

    rows: slice
    positions: Tensor  # [queries]
    pages: Tensor
    blocks: Tensor  # the block that each page holds
    tokens: Tensor  # the positions of the pages' tokens, up to the last query's

    def gather(self, paged: Tensor) -> Tensor:
        """The cached tokens as [head, tokens, channel]."""
        return paged[self.pages].transpose(0, 1).flatten(1, 2)[:, : len(self.tokens)].double()

    def causal_mask(self, window: int | None = None) -> Tensor:
        """[queries, 1, tokens], true where the query may see the token."""
        distances = self.positions[:, None, None] - self.tokens
        return (distances >= 0) & (distances < window) if window else distances >= 0

    def selection_mask(self, selection: Tensor) -> Tensor:
        """[queries, kv_heads, tokens], true where the query may see the token and has selected its block."""
        selected = (selection[self.rows, :, :, None] == self.blocks).any(dim=2)
        return selected.repeat_interleave(PAGE_SIZE, dim=-1)[..., : len(self.tokens)] & self.causal_mask()


def query_runs(batch: AttentionBatch, window: int | None = None) -> Iterator[QueryRun]:
    starts = batch.query_starts.tolist()
    for table, seq_len, start, end in zip(
        batch.block_tables, batch.seq_lens.tolist(), starts, starts[1:], strict=False
    ):
        for first in range(start, end, _ROWS_AT_ONCE):
            last = min(first + _ROWS_AT_ONCE, end)
            length = seq_len - (end - last)
            positions = torch.arange(length - (last - first), length, device=table.device)
            first_entry = max(0, int(positions[0]) + 1 - (window or length)) // PAGE_SIZE
            entries = torch.arange(first_entry, batch.own_blocks(length), device=table.device)
            blocks = entries * batch.stride + batch.offset
            tokens = (blocks[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=table.device)).flatten()
            yield QueryRun(slice(first, last), positions, table[entries].long(), blocks, tokens[tokens < length])


def attend(
    queries: Tensor, visible: Tensor, run: QueryRun, spec: AttentionSpec, cache: LayerCache
) -> tuple[Tensor, Tensor]:
    """Softmax attention of `run` over the tokens marked in `visible` [queries, kv_heads or 1, tokens].

    Returns the results [queries, heads, value_dim] and the log-sum-exps [queries, heads, 1].
    """
    grouped = queries[run.rows].double().unflatten(1, (spec.num_kv_heads, spec.group_size))
    scores = torch.einsum("qhgc,htc->qhgt", grouped, run.gather(cache.keys)) * spec.scale
    hidden = ~visible[:, :, None]
    scores = scores.masked_fill(hidden, -torch.inf)
    results = torch.einsum("qhgt,htc->qhgc", scores.softmax(dim=-1).masked_fill(hidden, 0), run.gather(cache.values))
    return results.flatten(1, 2), scores.logsumexp(dim=-1, keepdim=True).flatten(1, 2)


def attention(
    queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache, sinks: Tensor | None = None
) -> Tensor:
    out = queries.new_empty(len(queries), spec.num_heads * spec.value_dim)
    for run in query_runs(batch, spec.window):
        results, log_sums = attend(queries, run.causal_mask(spec.window), run, spec, cache)
        out[run.rows] = (results if sinks is None else results * (log_sums - sinks[:, None]).sigmoid()).flatten(1)
    return out


def partial_attention(
    queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache, blocks: Tensor | None = None
) -> Tensor:
    batch.check_window(spec.window)
    out = queries.new_empty(len(queries), spec.num_heads, spec.value_dim + 1, dtype=torch.float32)
    for run in query_runs(batch, spec.window):
        visible = run.causal_mask(spec.window) if blocks is None else run.selection_mask(blocks)
        out[run.rows] = torch.cat(attend(queries, visible, run, spec, cache), dim=-1)
    return out


def merge_attention(partials: Tensor, sinks: Tensor | None = None) -> Tensor:
    results, log_sums = partials[..., :-1].double(), partials[..., -1:].double()
    total = log_sums.logsumexp(dim=0)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None].double())
    weights = (log_sums - total).exp().masked_fill(log_sums == -torch.inf, 0)
    return (weights * results).sum(dim=0).flatten(1).float()
