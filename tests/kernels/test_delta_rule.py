"""The gated delta rule. Triton's interpreter is slow, so a sequence starts from a short prefix's state, moved on."""

import itertools

import pytest
import torch

from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.kernels.specs import NO_PAGE, UnsupportedError
from tests.support.kernels import assert_close, assert_same
from tests.support.recurrent import RecurrentLayer

SPEC = DeltaRuleSpec(1, 2, 16, 16)


def seeded(ops, spec=SPEC, like=None, **sizes):
    """A layer whose page 0 has a state, which the tests take for that of any position."""
    layer = RecurrentLayer(ops, spec, 260, like=like, **sizes)
    layer.run(([0], 0, 3))
    return layer


@pytest.mark.parametrize("spec", [DeltaRuleSpec(2, 4, 32, 16), DeltaRuleSpec(1, 1, 16, 64, conv_width=2)])
def test_a_mixed_batch_with_padding_matches_the_reference(ops, reference, spec):
    ours = seeded(ops, spec, pages=6)
    theirs = seeded(reference, spec, ours, pages=6)
    runs = [([1, 5], 0, 1), ([NO_PAGE] * 2, 0, 0), ([0, 2], 128, 133), ([NO_PAGE] * 2, 9, 9), ([0, 3], 128, 129)]
    assert_close(ops, ours.run(*runs, padding=2), theirs.run(*runs))
    runs = [([NO_PAGE, 2], 133, 134), ([1, 5], 1, 3)]
    assert_close(ops, ours.run(*runs), theirs.run(*runs))
    assert_same(ours.cache.conv, theirs.cache.conv)
    assert ours.cache.states[4:].isnan().all()


def test_every_cut_near_a_page_edge_gives_the_same_results_and_pages(ops):
    whole = seeded(ops)
    want = whole.run(([0, 1], 126, 131))
    for cuts in [[127], [128], [129], [130], [127, 128, 129, 130]]:
        layer, stops = seeded(ops, like=whole), [126, *cuts, 131]
        got = [layer.run(([0, 1], first, end)) for first, end in itertools.pairwise(stops)]
        assert torch.equal(torch.cat(got), want)
        assert_same(layer.tensors, whole.tensors)


def test_cuts_inside_the_first_tokens_convolution_give_the_same_bits(ops):
    layer = RecurrentLayer(ops, SPEC, 5)
    want = layer.run(([0], 0, 5))
    layer.run(*(([cut], 0, cut) for cut in (1, 2, 3)))
    got = layer.run(*(([cut], cut, 5) for cut in (1, 2, 3)))
    assert torch.equal(got, torch.cat([want[1:], want[2:], want[3:]]))


def test_a_shared_snapshot_is_only_read(ops):
    layer = seeded(ops)
    before = [tensor[0].clone() for tensor in layer.tensors]
    got = layer.run(([0, 1], 128, 131), ([0, 2], 128, 129), ([0, NO_PAGE], 128, 130))
    assert torch.equal(got[3:], got[[0, 0, 1]])
    assert_same([tensor[0] for tensor in layer.tensors], before)
    assert layer.cache.states[3].isnan().all()


@pytest.mark.parametrize("accepted", [0, 2, 3])
def test_drafts_change_no_state_and_can_be_run_again_from_their_page(ops, accepted):
    plain = seeded(ops, max_drafts=3)
    want, layer = plain.run(([0, 1], 128, 133)), seeded(ops, like=plain, max_drafts=3)
    assert torch.equal(layer.run(([0, 1], 128, 132, 3)), want[:4])
    rows, *arguments = layer.arguments(([0, 1], 129, 130 + accepted))
    rows[:accepted] = layer.cache.drafts[1, [position % 3 for position in range(129, 129 + accepted)]]
    assert torch.equal(ops.gated_delta_rule(rows, *arguments), want[1 : 2 + accepted])


def test_a_head_size_that_cannot_run_is_refused_by_name(ops):
    with pytest.raises(UnsupportedError, match=r"key_dim.*\b1000\b"):
        ops.new_state_cache(DeltaRuleSpec(1, 1, 1000, 16), 1)
