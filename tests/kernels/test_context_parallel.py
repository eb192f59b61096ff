"""Attention and selection over every nth block, and the merges of what the ranks give."""

import copy
from dataclasses import replace

import pytest
import torch

from farspan.kernels.candidates import NO_CANDIDATE, candidate_keys, merge_candidates
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.specs import FP8, PAGE_SIZE, AttentionSpec, IndexerSpec, TokenPlacement, UnsupportedError
from tests.support.kernels import PagedSequences, assert_close, random_projections

SPEC = AttentionSpec(4, 2, 16, 16, 0.25, IndexerSpec(16, 5, local_blocks=2, initial_blocks=1))
ONE_HEAD = AttentionSpec(2, 1, 16, 16, 0.25, IndexerSpec(16, 4))
RUNS = [(0, 1299, 1300), (1, 125, 130), (1, 9, 9), (0, 1022, 1026), (1, 0, 1)]  # the second has fewer blocks than ranks


def assert_close_partials(ops, got, want):
    empty = want[..., -1] == -torch.inf
    assert torch.equal(got[empty], want[empty])
    assert_close(ops, got[~empty][:, :-1], want[~empty][:, :-1])
    assert_close(ops, got[~empty][:, -1], want[~empty][:, -1])


@pytest.mark.parametrize(("spec", "stride"), [(SPEC, 2), (ONE_HEAD, 3), (ONE_HEAD, 8)], ids=["2", "3", "8"])
def test_the_ranks_together_give_what_one_does(ops, reference, spec, stride):
    projections = random_projections(ops, spec, [1300, 130])
    ours, theirs = PagedSequences(ops, spec, projections), PagedSequences(reference, spec, projections)
    blocks = theirs.select_blocks(RUNS)
    for paged in (ours, theirs):
        assert torch.equal(merge_candidates(paged.block_candidates(RUNS, stride)), blocks)
    for selection, whole in (None, theirs.attention(RUNS)), (blocks, theirs.sparse_attention(RUNS, blocks)):
        partials = ours.partial_attention(RUNS, stride, selection)
        assert_close_partials(ops, partials, theirs.partial_attention(RUNS, stride, selection))
        assert_close(ops, ops.merge_attention(partials), whole)


def test_prefill_and_decode_give_the_same_bits_where_a_ranks_span_and_segment_end(ops, reference):
    edge, spec = 32 * PAGE_SIZE, replace(ONE_HEAD, indexer=IndexerSpec(16, 4, local_blocks=0))
    projections = random_projections(ops, spec, [edge + 2])
    projections[0] += torch.rand_like(projections[0])  # inexact scores, so that their rounding counts
    projections[0][edge + 1, -16:] *= 9  # a key that only the last query may see
    paged, prefill = PagedSequences(ops, spec, projections), [(0, edge - 2, edge + 2)]
    decode = [(0, position, position + 1) for position in (edge - 1, edge)]
    blocks = paged.select_blocks(prefill)
    assert torch.equal(merge_candidates(paged.block_candidates(prefill, 2)), blocks)
    assert torch.equal(merge_candidates(paged.block_candidates(decode, 2, slack=5000)), blocks[1:3])
    theirs = PagedSequences(reference, spec, projections)
    for all_rows, two_rows in (None, None), (blocks, blocks[1:3].clone()):
        whole = paged.partial_attention(prefill, 2, all_rows)
        assert_close_partials(ops, whole, theirs.partial_attention(prefill, 2, all_rows))
        assert torch.equal(paged.partial_attention(decode, 2, two_rows, slack=5000), whole[:, 1:3])


@pytest.mark.parametrize(
    ("scores", "best"),
    [([1, 2, 1, 1, 2, 1, 0], [0, 1, 4, 6]), ([torch.nan, -2, -3, -torch.inf, -1, -2, -9], [1, 4, 5, 6])],
    ids=["ties", "negative"],
)
def test_equal_scores_on_several_ranks_go_to_the_lowest_block(ops, scores, best):
    projected = torch.ones(7 * PAGE_SIZE, sum(ONE_HEAD.projection_widths), device=ops.device)
    projected[:, -16:] = projected.new_tensor(scores).repeat_interleave(PAGE_SIZE)[:, None]
    candidates = PagedSequences(ops, ONE_HEAD, [projected]).block_candidates([(0, 895, 896)], 3)
    assert merge_candidates(candidates).flatten().tolist() == best
    assert (candidates == NO_CANDIDATE).sum() == 3 * 4 - 7


def test_keys_order_as_scores_do_and_both_zeros_tie():
    scores = torch.tensor([torch.inf, 3, 1e-45, -0.0, 0.0, -0.0, -1e-45, -3, -torch.inf, -torch.inf])
    keys = torch.cat([candidate_keys(scores, torch.arange(10)), torch.tensor([NO_CANDIDATE])])
    assert (keys[:-1] > keys[1:]).all()


@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
def test_a_rank_caches_its_own_blocks_and_scores_every_index_head(ops, fp8):
    """The second of four ranks, with one of two KV heads: it has blocks 1, 3 and 5, and the index keys of 1 and 5."""
    ops = copy.copy(ops)
    ops.cache_dtype = FP8 if fp8 else ops.dtype
    whole, length, runs = replace(SPEC, indexer=IndexerSpec(16, 2)), 5 * PAGE_SIZE + 2, [(0, 638, 642)]
    spec = replace(whole, num_heads=2, num_kv_heads=1, indexer=IndexerSpec(16, 2, num_heads=2))
    (projected,) = random_projections(ops, whole, [length])
    q, k, v, index_q, index_k = projected.split(list(whole.projection_widths), dim=1)
    position = torch.arange(length, device=ops.device)

    def slots(stride):
        block = position // PAGE_SIZE
        return torch.where(block % stride == 1, block // stride * PAGE_SIZE + position % PAGE_SIZE, -1)

    cache, cos_sin = ops.new_cache(spec, 3, 2), (torch.arange(16, device=ops.device) < 8).float().repeat(length, 1)
    assert (len(cache.keys), len(cache.index_keys)) == (3, 2)
    own = torch.cat([q[:, :32], k[:, :16], v[:, :16], index_q, index_k], dim=1)
    queries, index_queries = ops.rope_and_cache(own, spec, None, TokenPlacement(slots(2), cos_sin, slots(4)), cache)

    paged, table = PagedSequences(ops, whole, [projected]), position[None, :3].int()
    batch, index_batch = (replace(paged.batch(runs, 0, stride, 1), block_tables=table) for stride in (2, 4))
    want = ops.block_candidates(paged.index_queries[0][-4:], whole, paged.batch(runs, 0, 4, 1), paged.cache)
    assert torch.equal(ops.block_candidates(index_queries[-4:], spec, index_batch, cache), want)
    theirs = PagedSequences(ReferenceOps(ops.device, ops.dtype, ops.cache_dtype), whole, [projected])
    want = theirs.partial_attention(runs, 2)[1, :, :2]
    assert_close_partials(ops, ops.partial_attention(queries[-4:], spec, batch, cache), want)


def test_the_merge_takes_sinks_empty_parts_and_sums_far_apart(ops, reference):
    partials, sinks = torch.randn(3, 4, 5, 49, device=ops.device), torch.randn(5, device=ops.device)
    partials[:, 0, :, -1] *= 200
    for empty in (partials[0, 1], partials[:, 2]):
        empty[..., :-1], empty[..., -1] = 0, -torch.inf
    for given in (None, sinks):
        merged = ops.merge_attention(partials, given)
        assert_close(ops, merged, reference.merge_attention(partials, given))
        assert not merged[2].any()
    assert torch.equal(ops.merge_attention(partials[:, 3:].contiguous(), sinks), merged[3:])
    assert ops.merge_attention(partials[:, :0].contiguous()).shape == (0, 240)


def test_a_window_and_an_offset_past_the_stride_are_refused(ops):
    spec = AttentionSpec(1, 1, 16, 16, 1.0, window=5)
    paged = PagedSequences(ops, spec, random_projections(ops, spec, [2]))
    with pytest.raises(UnsupportedError, match="sliding window"):
        paged.partial_attention([(0, 0, 2)], 2)
    with pytest.raises(ValueError, match="offset"):
        paged.batch([(0, 0, 2)], stride=2, offset=2)
