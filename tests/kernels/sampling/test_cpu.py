"""The CPU kernels at full size, and under forced block sizes and thread counts."""

import numpy as np
import pytest
import torch

from farspan.kernels.cpu.sampling.launch import CpuSampling
from farspan.kernels.sampling import keep_mask
from tests.support.sampling import (
    KINDS,
    VOCAB_SIZES,
    assert_matches_sort,
    make_batch,
    make_row,
    mask_with,
    scattered_ties,
)

CUTS = [CpuSampling(block=block, threads=threads) for block, threads in [(1, 1), (77, 3), (8192, 2), (2**20, 1)]]


@pytest.mark.parametrize("vocab_size", [1, 2, 65, *VOCAB_SIZES])
@pytest.mark.slow
def test_kept_set_equals_a_float64_sort_however_the_work_is_cut(vocab_size):
    logits, filters = make_batch(128 if vocab_size < 50_000 else 38, vocab_size, seed=vocab_size)
    mask = keep_mask(logits, **filters)
    assert_matches_sort(mask, logits, **filters)
    for kernels, rows in zip(CUTS, (1, 2, 37, 17), strict=True):
        first = {name: value[:rows] for name, value in filters.items()}
        assert torch.equal(mask_with(kernels, logits[:rows], "cpu", **first), mask[:rows])


@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.999])
def test_masses_are_accurate_at_200k_tokens(top_p):
    rng = np.random.default_rng(0)
    lone_peak = torch.full((200_064,), -12.3).index_fill(0, torch.tensor(7), 0.1)  # every rounding error is the same
    logits = torch.stack([lone_peak, *(make_row(kind, 200_064, rng) for kind in KINDS)])
    assert_matches_sort(keep_mask(logits, top_p=top_p), logits, top_p=top_p)


@pytest.mark.parametrize("kernels", [CpuSampling(), *CUTS], ids=str)
@pytest.mark.parametrize("vocab_size", [8193, 151_936])
def test_ties_are_counted_across_blocks(kernels, vocab_size):
    logits, filters, expected = scattered_ties(vocab_size)
    assert torch.equal(mask_with(kernels, logits, "cpu", **filters), expected)
