"""MSA in plain torch: every score is computed, and attention is dense under a mask."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from farspan.kernels.reference.attention import QueryRun, attend, query_runs
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache


def block_scores(index_queries: Tensor, run: QueryRun, index_keys: Tensor) -> Tensor:
    """[queries, kv_heads, blocks], -inf for blocks that lie ahead of the query."""
    scores = index_queries[run.rows].double() @ run.gather(index_keys)[0].T
    scores = scores.masked_fill(~run.causal_mask()[:, None], -torch.inf)
    scores = pad(scores, (0, -run.length % PAGE_SIZE), value=-torch.inf)
    return torch.unflatten(scores, 2, (-1, PAGE_SIZE)).amax(dim=-1)


def select_blocks(index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    indexer, device = spec.indexer, index_queries.device
    assert indexer is not None and cache.index_keys is not None
    out = torch.full((*index_queries.shape[:2], indexer.top_k), -1, dtype=torch.int32, device=device)
    for run in query_runs(batch):
        scores = block_scores(index_queries, run, cache.index_keys)
        scores = scores.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
        block = torch.arange(scores.shape[-1], device=device)
        own = (run.positions // PAGE_SIZE)[:, None, None]
        forced = (block <= own) & ((block > own - indexer.local_blocks) | (block < indexer.initial_blocks))
        ranked = scores.masked_fill(forced, torch.inf).argsort(dim=-1, descending=True, stable=True)
        chosen = ranked[..., : indexer.top_k].sort(dim=-1).values
        out[run.rows, :, : chosen.shape[-1]] = chosen.masked_fill(chosen > own, -1)
    return out


def sparse_attention(
    queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
) -> Tensor:
    out = torch.empty_like(queries).flatten(1)
    for run in query_runs(batch):
        every_block = torch.arange(len(run.pages), device=queries.device)
        selected = (blocks[run.rows, :, :, None] == every_block).any(dim=2)
        visible = selected.repeat_interleave(PAGE_SIZE, dim=-1)[..., : run.length] & run.causal_mask()[:, None]
        out[run.rows] = attend(queries, visible, run, spec, cache)
    return out
