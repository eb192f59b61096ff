"""Sliding windows, sinks, wide heads, and values that differ from keys in width or origin."""

from dataclasses import replace

import pytest
import torch

from farspan.kernels.specs import AttentionSpec, HeadNorms
from tests.support.kernels import PagedSequences, assert_close, random_projections

SPEC = AttentionSpec(2, 1, 32, 32, 0.2)


@pytest.mark.parametrize("window", [1, 5, 128, 200])
def test_a_window_matches_the_reference_wherever_the_prefill_is_cut(ops, reference, window):
    spec, sinks = replace(SPEC, window=window), torch.tensor([1.5, -0.5], device=ops.device)
    projections = random_projections(ops, spec, [390, 7])
    paged, runs = PagedSequences(ops, spec, projections, sinks=sinks), [(0, 320, 390), (1, 0, 7)]
    whole = paged.attention(runs)
    assert_close(ops, whole, PagedSequences(reference, spec, projections, sinks=sinks).attention(runs))
    leaves_a_page = next(position for position in range(322, 390) if (position + 1 - window) % 128 == 0)
    parts = [(0, leaves_a_page - 1, leaves_a_page), (0, leaves_a_page, leaves_a_page + 1), (0, 381, 386)]
    assert torch.equal(paged.attention(parts), torch.cat([whole[first - 320 : end - 320] for _, first, end in parts]))


def test_a_sink_far_from_the_scores_takes_all_of_the_weight_or_none(ops):
    projections, runs = random_projections(ops, SPEC, [9]), [(0, 7, 9)]
    sinks = torch.tensor([500.0, -500.0], device=ops.device)
    got = PagedSequences(ops, SPEC, projections, sinks=sinks).attention(runs)
    assert not got[:, :32].any()
    assert_close(ops, got[:, 32:], PagedSequences(ops, SPEC, projections).attention(runs)[:, 32:])


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(4, 2, 192, 64, 0.07, value_head_dim=128),
        AttentionSpec(4, 2, 512, 128, 0.05, values_from_keys=True),
    ],
    ids=["narrow-values", "values-from-keys"],
)
def test_wide_heads_with_normed_values_match_the_reference(ops, reference, spec):
    query, key, value = (
        torch.randn(size, device=ops.device) for size in (spec.head_dim, spec.head_dim, spec.value_dim)
    )
    projections, norms = random_projections(ops, spec, [131]), HeadNorms(0.1, query, key, value=value)
    paged, runs = PagedSequences(ops, spec, projections, norms), [(0, 126, 131)]
    whole = paged.attention(runs)
    assert_close(ops, whole, PagedSequences(reference, spec, projections, norms).attention(runs))
    assert torch.equal(paged.attention([(0, 129, 130)]), whole[3:4])
