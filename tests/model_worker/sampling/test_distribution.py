"""Seeded statistical tests. Triton's interpreter is too slow for them, so its draws are checked one by one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from farspan.model_worker.sampling import Sampler, SamplingParams
from tests.support.sampling import device_of, ops_of, sorted_prefix

DRAWS = 20_000

pytestmark = pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)])


def draw(backend, row, params, seeds, positions):
    sampler = Sampler(len(row), ops_of(backend))
    states = {seed: sampler.start(replace(params, seed=seed), []) for seed in set(seeds)}
    logits = row.to(device_of(backend)).expand(len(seeds), -1)
    return sampler.sample(logits, [states[seed] for seed in seeds], positions).token_ids.cpu().numpy()


def assert_follows(outcomes, probabilities):
    """Pearson's test, with the bar that a true sampler passes all but once in 10,000 times."""
    counts, expected = np.bincount(outcomes, minlength=len(probabilities)), probabilities * len(outcomes)
    possible = expected > 0
    assert not counts[~possible].any()
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert torch.special.gammaincc(torch.tensor((possible.sum() - 1) / 2), torch.tensor(statistic / 2)) > 1e-4


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(temperature=1.5),
        SamplingParams(temperature=0.7, top_p=0.8),
        SamplingParams(top_k=40, top_p=0.9),
        SamplingParams(temperature=2.0, min_p=0.3),
    ],
    ids=["temperature", "top-p", "top-k", "min-p"],
)
def test_draws_follow_the_filtered_distribution(backend, params, varied):
    row = (4 * torch.randn(300, generator=torch.Generator().manual_seed(0))).round() / 4  # with ties at every cut
    scaled = row.double() / params.temperature
    order, kept, _ = sorted_prefix(scaled, params.top_k, params.top_p, params.min_p)
    probabilities = np.zeros(len(row))
    probabilities[order[:kept]] = scaled[order[:kept]].softmax(0)
    counting, constant = range(DRAWS), [7] * DRAWS
    seeds, positions = (counting, constant) if varied == "seed" else (constant, counting)
    assert_follows(draw(backend, row, params, seeds, positions), probabilities)


def test_a_long_tail_of_rare_tokens_gets_its_share(backend):
    row = torch.zeros(16_384).index_fill(0, torch.tensor(5), 10.0)
    tokens = draw(backend, row, SamplingParams(), [1] * 4000, range(4000))
    groups = np.where(np.arange(len(row)) == 5, 16, np.arange(len(row)) // 1024)
    assert_follows(groups[tokens], np.bincount(groups, row.double().softmax(0)))


@pytest.mark.parametrize(("seed_step", "position_step"), [(1, 0), (0, 1), (1, -1), (2**32, 0)])
def test_neighbouring_seeds_and_positions_are_independent(backend, seed_step, position_step):
    positions = np.arange(1, 2 * DRAWS, 2)
    first = draw(backend, torch.zeros(8), SamplingParams(), [3] * DRAWS, positions)
    second = draw(backend, torch.zeros(8), SamplingParams(), [3 + seed_step] * DRAWS, positions + position_step)
    assert_follows(8 * first + second, np.full(64, 1 / 64))
