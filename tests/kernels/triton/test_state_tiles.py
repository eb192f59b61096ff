"""The delta rule with a GPU's division of the work, which the interpreter otherwise gives to one program."""

from dataclasses import replace

import pytest
import torch

from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.kernels.specs import UnsupportedError
from tests.support.delta_rule_runs import random_weights, run_in_steps
from tests.support.kernels import assert_close, assert_same, randn

pytestmark = pytest.mark.triton

SPEC = DeltaRuleSpec(1, 2, 248, 10)  # a program takes 4 of a head's 10 columns, and the inputs are kept 512 at a time


def test_programs_that_divide_heads_and_tokens_give_the_same_bits(ops, reference, monkeypatch):
    monkeypatch.setattr("farspan.kernels.triton.runtime.tiles.rows_per_program", lambda tensor, on_gpu: on_gpu)
    weights, projected = random_weights(SPEC, ops.device), randn(ops, 10, sum(SPEC.projection_widths))
    whole, cache = run_in_steps(ops, SPEC, weights, projected, [])
    cut, cut_cache = run_in_steps(ops, SPEC, weights, projected, [1, 8], drafts=2)
    want, want_cache = run_in_steps(reference, SPEC, weights, projected, [1, 8], drafts=2)
    assert_close(ops, whole, want)
    assert torch.equal(cut, whole)
    assert torch.equal(cut_cache.states, cache.states)
    assert_same(cut_cache.conv, want_cache.conv)
    assert_same(cut_cache.drafts.float(), want_cache.drafts)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"key_dim": 512}, "key_dim.*512"), ({"conv_width": 1}, "conv_width.*1"), ({"num_key_heads": 3}, "3 key heads")],
)
def test_a_geometry_that_cannot_run_is_refused_by_name(ops, change, cause):
    with pytest.raises(UnsupportedError, match=cause):
        ops.new_state_cache(replace(SPEC, **change), 1)
