from dataclasses import replace

import pytest
import torch

from farspan.kernels.specs import PAGE_SIZE, AttentionSpec, IndexerSpec
from tests.support.kernels import PagedSequences, assert_close, random_projections

SPECS = {
    "m3": AttentionSpec(16, 1, 128, 64, 128**-0.5, IndexerSpec(128, 4)),
    "forced": AttentionSpec(6, 3, 32, 16, 0.2, IndexerSpec(16, 5, local_blocks=2, initial_blocks=1)),
}
LENGTHS = [1, 1400, 130, 300, 900, 1030]
RUNS = [(0, 0, 1), (1, 1399, 1400), (2, 125, 130), (3, 300, 300), (4, 891, 900), (5, 1021, 1030)]


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_mixed_batch_matches_the_reference(ops, reference, spec):
    projections = random_projections(ops, spec, LENGTHS)
    ours, theirs = PagedSequences(ops, spec, projections), PagedSequences(reference, spec, projections)
    blocks = ours.select_blocks(RUNS)
    torch.testing.assert_close(blocks, theirs.select_blocks(RUNS))
    assert_close(ops, ours.sparse_attention(RUNS, blocks), theirs.sparse_attention(RUNS, blocks))


@pytest.mark.parametrize("edge", [128, 640, 1024])
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_prefill_chunks_and_decode_give_the_same_bits_around_an_edge(ops, spec, edge):
    projections = random_projections(ops, spec, [edge + 4, 70])
    projections[0] += torch.rand_like(projections[0])  # inexact scores, so that their rounding counts
    paged = PagedSequences(ops, spec, projections)
    whole = paged.sparse_attention([(0, edge - 5, edge + 4)])
    decoded = paged.sparse_attention([(0, position, position + 1) for position in range(edge - 1, edge + 2)], slack=250)
    assert torch.equal(decoded, whole[4:7])
    among_others = paged.sparse_attention([(1, 67, 70), (0, edge - 5, edge), (0, edge, edge + 4)])
    assert torch.equal(among_others[3:], whole)


def index_key_columns(spec):
    return slice(-spec.indexer.head_dim, None)


@pytest.mark.parametrize("first", [9000, 8997], ids=["decode", "prefill"])
def test_tied_blocks_go_to_the_lowest(ops, first):
    spec = AttentionSpec(1, 1, 16, 16, 1.0, IndexerSpec(16, 6))
    projected = torch.ones(9001, sum(spec.projection_widths), device=ops.device)
    for block in (69, 33, 64):
        projected[block * PAGE_SIZE + 5, index_key_columns(spec)] = 2
    blocks = PagedSequences(ops, spec, [projected]).select_blocks([(0, first, 9001)])
    assert blocks.tolist() == [[[0, 1, 33, 64, 69, 70]]] * (9001 - first)


def test_a_key_ahead_of_the_query_does_not_score(ops):
    spec = AttentionSpec(1, 1, 16, 16, 1.0, IndexerSpec(16, 1, local_blocks=0))
    projected = torch.ones(140, sum(spec.projection_widths), device=ops.device)
    projected[135, index_key_columns(spec)] = 2
    blocks = PagedSequences(ops, spec, [projected]).select_blocks([(0, 133, 137)])
    assert blocks.flatten().tolist() == [0, 0, 1, 1]


def test_nan_scores_still_select_distinct_visible_blocks(ops):
    spec = SPECS["m3"]
    (projected,) = random_projections(ops, spec, [900])
    projected[:, index_key_columns(spec)] = torch.nan
    for chosen in PagedSequences(ops, spec, [projected]).select_blocks([(0, 898, 900), (0, 899, 900)])[:, 0].tolist():
        assert chosen == sorted(set(chosen)) and chosen[0] >= 0 and chosen[-1] == 7


def test_selecting_every_block_is_dense_attention(ops):
    spec = replace(SPECS["m3"], indexer=IndexerSpec(128, 16))
    paged, runs = PagedSequences(ops, spec, random_projections(ops, spec, [2048])), [(0, 2045, 2048)]
    assert_close(ops, paged.sparse_attention(runs), paged.attention(runs))


def test_a_batch_without_queries_gives_no_rows(ops):
    spec = SPECS["forced"]
    assert PagedSequences(ops, spec, random_projections(ops, spec, [5])).sparse_attention([(0, 5, 5)]).shape == (0, 192)
