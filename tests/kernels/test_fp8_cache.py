import pytest
import torch

from farspan.kernels.backend import load_backend
from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.formats.quantize import to_fp8
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.specs import (
    FP8,
    PAGE_SIZE,
    AttentionBatch,
    AttentionSpec,
    IndexerSpec,
    TokenPlacement,
    UnsupportedError,
)
from tests.support.kernels import PagedSequences, assert_close, assert_same, random_projections

SPECS = {
    "m3": AttentionSpec(16, 1, 128, 64, 128**-0.5, IndexerSpec(128, 3)),
    "uneven": AttentionSpec(4, 2, 48, 16, 0.2, IndexerSpec(16, 3)),
}


@pytest.fixture(
    params=[
        *available_instruction_sets(),
        pytest.param("triton-float32", marks=pytest.mark.gpu),
        pytest.param("triton", marks=pytest.mark.triton),
    ]
)
def ops(request, triton_device):
    torch.manual_seed(0)
    if not request.param.startswith("triton"):
        return CpuOps(torch.float32, request.param, cache_dtype=FP8)
    from farspan.kernels.triton.backend import TritonOps

    half = torch.bfloat16 if triton_device.type == "cuda" else torch.float16
    return TritonOps(triton_device, half if request.param == "triton" else torch.float32, cache_dtype=FP8)


@pytest.fixture
def reference(ops):
    return ReferenceOps(ops.device, ops.dtype, FP8)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_mixed_batch_matches_the_reference_and_decode_matches_prefill(ops, reference, spec):
    projections = random_projections(ops, spec, [1, 130, 643])
    ours, theirs = PagedSequences(ops, spec, projections), PagedSequences(reference, spec, projections)
    runs, singly = [(0, 0, 1), (1, 128, 129), (2, 636, 643)], [(2, end - 1, end) for end in (640, 641, 642, 643)]
    assert torch.equal(ours.select_blocks(runs), theirs.select_blocks(runs))
    for op in (PagedSequences.attention, PagedSequences.sparse_attention):
        whole = op(ours, runs)
        assert_close(ops, whole, op(theirs, runs))
        assert torch.equal(op(ours, singly), whole[-4:])


def test_values_round_to_even_and_saturate(ops):
    """Each token is a sequence of its own, so attention returns its value as it was cached."""
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    halfway, step = (codes[1:] + codes[:-1]) / 2, 1 + torch.finfo(ops.activation_dtype).eps
    beyond = torch.tensor([449, 464, 465, 480, 6e4, torch.inf, torch.nan])
    values = torch.cat([codes, halfway, halfway * step, halfway / step, beyond])
    values = torch.cat([values, -values]).view(8, 128).to(ops.device, ops.activation_dtype)
    spec, tokens = AttentionSpec(1, 1, 128, 16, 1.0), torch.arange(9, dtype=torch.int32, device=ops.device)
    cache, placement = (
        ops.new_cache(spec, 8),
        TokenPlacement(tokens[:8].long() * PAGE_SIZE, values.new_ones(8, 16).float()),
    )
    queries, _ = ops.rope_and_cache(torch.nn.functional.pad(values, (256, 0)), spec, None, placement, cache)
    batch = AttentionBatch(tokens, torch.ones_like(tokens[:8]), tokens[:8, None], 1, 1)
    assert_same(ops.attention(queries, spec, batch, cache).float(), to_fp8(values).float())


def test_keys_and_index_keys_saturate(ops, reference):
    spec = AttentionSpec(1, 1, 16, 16, 1e-3, IndexerSpec(16, 2))
    (projected,) = random_projections(ops, spec, [400])
    projected[:, 16:32] *= 512
    projected[:, -32:-16], projected[130, -16:], projected[300, -16:] = 1, 512, 4096  # a tie, once saturated
    ours, runs = PagedSequences(ops, spec, [projected]), [(0, 399, 400)]
    assert ours.select_blocks(runs).tolist() == [[[1, 3]]]
    assert_close(ops, ours.attention(runs), PagedSequences(reference, spec, [projected]).attention(runs))


def test_a_value_takes_one_byte(ops):
    cache = ops.new_cache(SPECS["m3"], 3)
    held = cache.keys.nbytes + cache.values.nbytes + cache.index_keys.nbytes
    assert held == 3 * PAGE_SIZE * SPECS["m3"].cached_values_per_token


def test_another_cache_type_is_refused():
    with pytest.raises(UnsupportedError, match="float8_e5m2"):
        load_backend(torch.device("cpu"), torch.bfloat16, torch.float8_e5m2)
