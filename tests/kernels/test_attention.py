import pytest
import torch

from farspan.kernels.specs import AttentionSpec, UnsupportedError
from tests.support.kernels import PagedSequences, assert_close, random_projections

SPECS = {
    "smollm2": AttentionSpec(6, 2, 64, 64, 0.125),
    "m3": AttentionSpec(16, 1, 128, 64, 128**-0.5),
    "ungrouped": AttentionSpec(2, 2, 48, 16, 0.3),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_mixed_batch_matches_the_reference(ops, reference, spec):
    projections = random_projections(ops, spec, [1, 37, 1200, 129, 200, 520])
    runs = [(0, 0, 1), (1, 0, 37), (2, 1199, 1200), (4, 200, 200), (3, 127, 129), (5, 505, 520)]
    got = PagedSequences(ops, spec, projections).attention(runs)
    assert_close(ops, got, PagedSequences(reference, spec, projections).attention(runs))


@pytest.mark.parametrize("edge", [128, 512, 1024, 1152])
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_prefill_chunks_and_decode_give_the_same_bits_around_an_edge(ops, spec, edge):
    paged = PagedSequences(ops, spec, random_projections(ops, spec, [edge + 4, 70]))
    whole = paged.attention([(0, edge - 5, edge + 4)])
    decoded = paged.attention([(0, position, position + 1) for position in range(edge - 1, edge + 2)], slack=250)
    assert torch.equal(decoded, whole[4:7])
    among_others = paged.attention([(1, 67, 70), (0, edge - 5, edge), (0, edge, edge + 4)])
    assert torch.equal(among_others[3:], whole)


def test_scores_far_apart_do_not_overflow(ops, reference):
    spec = AttentionSpec(2, 1, 32, 32, 4.0)
    projections = random_projections(ops, spec, [700])
    runs = [(0, 690, 700), (0, 650, 651)]
    got = PagedSequences(ops, spec, projections).attention(runs)
    assert_close(ops, got, PagedSequences(reference, spec, projections).attention(runs))


def test_a_batch_without_queries_gives_no_rows(ops):
    spec = SPECS["smollm2"]
    assert PagedSequences(ops, spec, random_projections(ops, spec, [5])).attention([(0, 5, 5)]).shape == (0, 384)


def test_a_head_size_that_cannot_run_is_refused_by_name(ops):
    with pytest.raises(UnsupportedError, match=r"head_dim.*\b20\b"):
        ops.new_cache(AttentionSpec(2, 1, 20, 20, 1.0), 1)
