"""Selection in long sequences, where ranges of blocks are ranked apart and most blocks are only prefiltered."""

import pytest
import torch

from farspan.kernels.candidates import merge_candidates
from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.specs import FP8, PAGE_SIZE, AttentionSpec, IndexerSpec
from tests.support.kernels import PagedSequences


def sequence_with(ops, spec, index_queries, index_keys):
    """The queries are those of the last tokens."""
    projected = torch.zeros(len(index_keys), sum(spec.projection_widths))
    *_, queries, keys = projected.split(list(spec.projection_widths), dim=1)
    queries[-len(index_queries) :], keys[:] = index_queries, index_keys
    return PagedSequences(ops, spec, [projected])


def test_a_key_planted_anywhere_in_a_million_tokens_is_found():
    torch.manual_seed(0)
    length, count = 1 << 20, 64
    spec = AttentionSpec(1, 1, 16, 16, 1.0, IndexerSpec(32, 2))
    places = torch.randperm(length - PAGE_SIZE)[:count]
    places[:6] = torch.tensor([0, 127, 128, length // 2 - 1, length // 2, length - PAGE_SIZE - 1])
    needles = torch.nn.functional.normalize(torch.randn(count, 32))
    keys = (torch.rand(length, 32) - 0.5) / 3  # norms stay under the needles'
    keys[places] = needles
    ops = CpuOps(torch.bfloat16)
    sequence = sequence_with(ops, spec, needles, keys)
    want = torch.stack([places // PAGE_SIZE, torch.full((count,), length // PAGE_SIZE - 1)], dim=1)[:, None].int()

    assert torch.equal(sequence.select_blocks([(0, length - count, length)]), want)
    for query in range(8):
        position = length - count + query
        assert torch.equal(sequence.select_blocks([(0, position, position + 1)])[0], want[query])


def gaussian(count, size):
    return torch.randn(count, size)


def tied(count, size):
    return torch.randn(50, size).round()[torch.randint(50, (count,))]


def nearly_alike(count, size):
    return torch.ones(size) + 0.01 * torch.randn(count, size)


def one_loud_channel(count, size):
    values = torch.randn(count, size)
    values[:, 4:6] *= 40
    return values


def scales_far_apart(count, size):
    return torch.randn(count, size) * (10 ** (6 * torch.rand(count // 16, 1) - 3)).repeat_interleave(16, dim=0)


def extremes(count, size):
    values = torch.randn(count, size)
    for run, factor in zip(values.split(count // 16), [0.0, 1e-30, 1e-13, 1e-11, 1e11, 1e13], strict=False):
        run *= factor
    values[-5, 20], values[-count // 3, 21] = torch.nan, torch.inf
    return values


def parallel_to_the_limit(count, size):
    """Products as large as 16 bits allow, of either sign, and rounding errors that all point one way."""
    return torch.randn(count, 1).sign() * (1 + 0.05 * torch.rand(count, 1)) * torch.ones(size)


# One for each kind of byte product and of exact score: 16-bit sums, VNNI, rounded queries, and AMX.
FILTERING_SETS = ("avx2", "avx512", "avx512-bf16-emulated", "amx-bf16", "amx-bf16-emulated")


@pytest.mark.parametrize("isa", [it for it in FILTERING_SETS if it in available_instruction_sets()])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 128), (torch.float32, 48), (FP8, 80)])
@pytest.mark.parametrize(
    "make", [gaussian, tied, nearly_alike, one_loud_channel, scales_far_apart, extremes, parallel_to_the_limit]
)
@pytest.mark.slow
def test_prefill_selects_what_decode_does(make, dtype, size, isa):
    """Decode has too few rows to be prefiltered, so it scores every block exactly."""
    torch.manual_seed(0)
    length, count = 260 * PAGE_SIZE, 48
    spec = AttentionSpec(1, 1, 16, 16, 1.0, IndexerSpec(size, 4, initial_blocks=1))
    ops = CpuOps(torch.bfloat16, isa, cache_dtype=FP8) if dtype == FP8 else CpuOps(dtype, isa)
    sequence = sequence_with(ops, spec, make(count, size), make(length, size))
    decoded = sequence.select_blocks([(0, position, position + 1) for position in range(length - count, length)])
    assert torch.equal(sequence.select_blocks([(0, length - count, length)]), decoded)


@pytest.mark.parametrize(("local", "initial", "heads"), [(0, 0, 1), (1, 0, 1), (3, 2, 2)])
@pytest.mark.parametrize("length", [700, 259 * PAGE_SIZE + 50])
def test_a_run_of_queries_that_spans_blocks_selects_what_each_does_alone(local, initial, heads, length):
    torch.manual_seed(0)
    spec, count = AttentionSpec(heads, heads, 16, 16, 1.0, IndexerSpec(32, 5, local, initial)), 500
    sequence = sequence_with(CpuOps(torch.bfloat16), spec, gaussian(count, 32 * heads), gaussian(length, 32))
    decoded = sequence.select_blocks([(0, position, position + 1) for position in range(length - count, length)])
    assert torch.equal(sequence.select_blocks([(0, length - count, length)]), decoded)


@pytest.mark.parametrize("make", [gaussian, tied])
def test_prefiltered_candidates_of_two_ranks_give_the_selection_of_one(make):
    torch.manual_seed(0)
    spec, length = AttentionSpec(1, 1, 16, 16, 1.0, IndexerSpec(32, 5, 2, 1, num_heads=2)), 515 * PAGE_SIZE + 20
    sequence = sequence_with(CpuOps(torch.bfloat16), spec, make(170, 64), make(length, 32))
    decoded = sequence.select_blocks([(0, position, position + 1) for position in range(length - 170, length)])
    assert torch.equal(merge_candidates(sequence.block_candidates([(0, length - 170, length)], 2)), decoded)
