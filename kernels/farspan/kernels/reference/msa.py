"""MSA in plain torch: every score is computed, and attention is dense under a mask."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from farspan.kernels.candidates import NO_CANDIDATE, candidate_keys
from farspan.kernels.reference.attention import QueryRun, attend, query_runs
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, IndexerSpec, LayerCache


def block_scores(index_queries: Tensor, run: QueryRun, index_keys: Tensor) -> Tensor:
    """[queries, index_heads, blocks], -inf for blocks that lie ahead of the query."""
    scores = index_queries[run.rows].double() @ run.gather(index_keys)[0].T
    scores = scores.masked_fill(~run.causal_mask(), -torch.inf)
    scores = pad(scores, (0, -len(run.tokens) % PAGE_SIZE), value=-torch.inf)
    return torch.unflatten(scores, 2, (len(run.pages), PAGE_SIZE)).amax(dim=-1)


def _ranked(
    index_queries: Tensor, indexer: IndexerSpec, batch: AttentionBatch, cache: LayerCache
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each run's rows, their best scores, and those scores' blocks, with -1 for one that lies ahead of the query."""
    assert cache.index_keys is not None
    for run in query_runs(batch):
        scores = block_scores(index_queries, run, cache.index_keys).float()
        scores = scores.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
        block, own = run.blocks, (run.positions // PAGE_SIZE)[:, None, None]
        forced = (block <= own) & ((block > own - indexer.local_blocks) | (block < indexer.initial_blocks))
        scores, entries = scores.masked_fill(forced, torch.inf).sort(dim=-1, descending=True, stable=True)
        best = block[entries[..., : indexer.top_k]]
        yield run.rows, scores[..., : indexer.top_k], best.masked_fill(best > own, -1)


def select_blocks(index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    assert spec.indexer is not None
    out = index_queries.new_full((*index_queries.shape[:2], spec.indexer.top_k), -1, dtype=torch.int32)
    for rows, _, blocks in _ranked(index_queries, spec.indexer, batch, cache):
        order = blocks.masked_fill(blocks < 0, batch.max_seq_len).argsort(dim=-1)
        out[rows, :, : blocks.shape[-1]] = blocks.gather(-1, order)
    return out


def block_candidates(index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    assert spec.indexer is not None
    out = index_queries.new_full((*index_queries.shape[:2], spec.indexer.top_k), NO_CANDIDATE, dtype=torch.int64)
    for rows, scores, blocks in _ranked(index_queries, spec.indexer, batch, cache):
        out[rows, :, : blocks.shape[-1]] = candidate_keys(scores, blocks).masked_fill(blocks < 0, NO_CANDIDATE)
    return out


def sparse_attention(
    queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
) -> Tensor:
    out = torch.empty_like(queries).flatten(1)
    for run in query_runs(batch):
        out[run.rows] = attend(queries, run.selection_mask(blocks), run, spec, cache)[0].flatten(1)
    return out
