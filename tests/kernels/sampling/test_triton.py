"""The Triton kernels under forced block sizes and split counts, and on each path of their search."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.sizes import sized
from farspan.kernels.sampling import keep_mask
from farspan.kernels.sampling.mask import filter_settings
from farspan.kernels.triton.sampling import rows as triton_rows
from farspan.kernels.triton.sampling.launch import TritonSampling
from tests.support.sampling import (
    VOCAB_SIZES,
    assert_matches_sort,
    make_batch,
    make_row,
    mask_with,
    scattered_ties,
)

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy's, on NaN padding


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_kept_set_equals_a_float64_sort(triton_device, vocab_size):
    rows = 6 if vocab_size < 10_000 else 2
    logits, filters = make_batch(rows, vocab_size, seed=vocab_size % 7)
    mask = mask_with(TritonSampling(block=8192, splits=3), logits, triton_device, **filters)
    assert_matches_sort(mask, logits, **filters)


@pytest.mark.parametrize(
    "kernels",
    [
        TritonSampling(block=8192, splits=1),
        TritonSampling(block=2048, splits=1),
        TritonSampling(block=2048, splits=4),
        TritonSampling(block=4096),
        TritonSampling(block=2048, splits=3, capacity=1024),  # too small for the ties, so the row is searched
    ],
    ids=str,
)
def test_ties_are_counted_across_blocks_and_splits(triton_device, kernels):
    logits, filters, expected = scattered_ties(30_011)
    assert torch.equal(mask_with(kernels, logits, triton_device, **filters), expected)


@pytest.mark.parametrize("bracket", [(-9.0, -2.5), (3.0, 9.0), (1.0, -1.0)], ids=["too low", "too high", "empty"])
def test_a_wrong_guess_changes_nothing(triton_device, bracket):
    class Misled(TritonSampling):
        def _collect(self, logits, settings, search, logprobs):
            search.marks[:, triton_rows.LOW.value], search.marks[:, triton_rows.HIGH.value] = bracket
            super()._collect(logits, settings, search, logprobs)

    logits = torch.randn(2, 2049, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    filters = {"top_k": torch.tensor([0, 500]), "top_p": torch.tensor([0.7, 1.0])}
    assert_matches_sort(mask_with(Misled(groups=256), logits, triton_device, **filters), logits, **filters)


def test_the_guess_is_narrow_and_holds_the_cut(triton_device):
    rng = np.random.default_rng(0)
    logits = torch.stack([make_row(kind, 131_072, rng) for kind in ("peaked", "normal", "flat")]).to(triton_device)
    kernels = TritonSampling(block=8192, splits=1)
    marks, tallies, _ = kernels._find_cuts(logits, filter_settings(logits, top_p=0.9))
    low, high, cut = (marks[:, column.value] for column in (triton_rows.LOW, triton_rows.HIGH, triton_rows.CUT))
    assert ((low <= cut) & (cut <= high)).all()
    assert (tallies[:, triton_rows.COUNT_INSIDE.value] <= kernels.capacity // 2).all()


def test_rows_without_filters_skip_the_search(triton_device):
    logits = torch.randn(3, 3000, generator=torch.Generator().manual_seed(0)).to(triton_device)
    settings = filter_settings(logits, top_k=torch.tensor([0, 5, 3000]))
    _, tallies, _ = TritonSampling()._find_cuts(logits, settings)
    assert (tallies[:, triton_rows.TOTAL_MASS.value] > 0).tolist() == [False, True, False]


@pytest.mark.parametrize("vocab_size", [131_072, 200_064])
def test_every_batch_size_fills_the_chip(vocab_size):
    for rows in range(1, 513):
        splits, blocks_per_split = TritonSampling().split(torch.empty(rows, vocab_size, device="meta"))
        blocks = -(-vocab_size // TritonSampling().block)
        assert (splits - 1) * blocks_per_split < blocks <= splits * blocks_per_split
        assert rows * splits >= min(4 * 132, rows * blocks)


@pytest.mark.gpu
@pytest.mark.parametrize("vocab_size", sized(VOCAB_SIZES, VOCAB_SIZES[:1]))
def test_full_batches_equal_a_float64_sort_however_they_are_split(triton_device, vocab_size):
    logits, filters = make_batch(sized(128, 2), vocab_size, seed=vocab_size)
    mask = keep_mask(logits.to(triton_device), **filters).cpu()
    assert_matches_sort(mask, logits, **filters)
    for rows in sized((1, 2, 37, 38, 67), (1,)):
        first = {name: value[:rows] for name, value in filters.items()}
        assert torch.equal(keep_mask(logits[:rows].to(triton_device), **first).cpu(), mask[:rows])
    for splits in sized((1, 3, 64), (3,)):
        assert torch.equal(mask_with(replace(TritonSampling(), splits=splits), logits, triton_device, **filters), mask)
