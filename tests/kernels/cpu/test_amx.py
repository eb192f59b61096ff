"""The AMX tiles: the emulation's order of sums, the edges of their steps of 32 along K, and their machine code."""

import re

import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.cpu.gemm.select import exact_gemm
from farspan.kernels.cpu.msa.prefilter_routines import estimate_on_amx
from farspan.kernels.cpu.runtime.isa import instruction_set
from farspan.kernels.specs import FP8, AttentionSpec
from tests.support.assembly import assembly_of
from tests.support.kernels import PagedSequences, assert_close, randn, random_mxfp8, random_projections

needs_amx = pytest.mark.skipif("amx-bf16" not in available_instruction_sets(), reason="needs AMX")


@pytest.fixture(params=[pytest.param("amx-bf16", marks=needs_amx), "amx-bf16-emulated"])
def ops(request):
    torch.manual_seed(0)
    return CpuOps(torch.bfloat16, request.param)


def in_amx_order(x, weight):
    """For each 32 values along K, a float32 chain over the even ones and one over the odd. Each product is exact."""
    total = torch.zeros(len(x), len(weight))
    for first in range(0, x.shape[1], 32):
        chains = torch.zeros(2, *total.shape)
        for k in range(first, min(first + 32, x.shape[1])):
            chains[k % 2] += x[:, k, None] * weight[:, k]
        total += chains[0] + chains[1]
    return total


@pytest.mark.parametrize(("rows", "k", "columns"), [(1, 31, 70), (16, 32, 16), (17, 97, 48), (50, 1091, 150)])
def test_a_product_has_the_bits_of_the_hardwares_order(ops, rows, k, columns):
    x, weight = (randn(ops, count, k) * 2.0 ** torch.randint(-8, 8, (count, k)) for count in (rows, columns))
    assert torch.equal(ops.linear(x, ops.pack_linear(weight)), in_amx_order(x, weight))


def test_mxfp8_weights_give_the_bits_of_their_bfloat16_values(ops):
    x, weight = randn(ops, 37, 1120), random_mxfp8(150, 1120)
    assert torch.equal(ops.linear(x, ops.pack_linear(weight)), ops.linear(x, ops.pack_linear(weight.dequantize())))


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("head_dim", [16, 80, 128])
@pytest.mark.slow
def test_unwritten_slots_spoil_no_step_that_they_share(ops, reference, cache_dtype, head_dim):
    """The cache is full of NaN, and each sequence ends at another offset in a step."""
    ops, spec = CpuOps(ops.dtype, ops.isa.name, cache_dtype=cache_dtype), AttentionSpec(5, 1, head_dim, 0, 0.1)
    reference.cache_dtype, lengths = cache_dtype, [1, 2, 31, 32, 33, 127, 128, 129, 159]
    projections, runs = random_projections(ops, spec, lengths), [(row, 0, end) for row, end in enumerate(lengths)]
    got, want = PagedSequences(ops, spec, projections), PagedSequences(reference, spec, projections)
    whole = got.attention(runs)
    assert_close(ops, whole, want.attention(runs))
    last_rows = torch.tensor(lengths).cumsum(0) - 1
    assert torch.equal(got.attention([(row, end - 1, end) for row, _, end in runs]), whole[last_rows])


@needs_amx
def test_torch_may_use_the_tiles_between_two_calls():
    ops, x, weight = CpuOps(torch.bfloat16, "amx-bf16", threads=1), torch.randn(40, 256), torch.randn(64, 256)
    packed = ops.pack_linear(weight)
    before = ops.linear(x, packed)
    assert (x[:7].bfloat16() @ weight.bfloat16().T).isfinite().all()
    assert torch.equal(ops.linear(x, packed), before)


@pytest.mark.parametrize(("rows", "loads"), [(1, 5), (32, 4)])
def test_a_step_of_the_machine_code_is_four_products_and_their_loads(rows, loads):
    tile = exact_gemm(instruction_set("amx-bf16"), torch.bfloat16).tiles[rows - 1]
    assembly = assembly_of("amx-bf16", tile, "sapphirerapids")
    assert re.findall(r"\t((?:st|ld)tilecfg|tilerelease)", assembly) == ["sttilecfg", "ldtilecfg"]
    step = next(block for block in re.split(r"\n\.LBB\w+:", assembly) if "prefetch" in block and "tdpbf16ps" in block)
    assert (step.count("tileloadd\t"), step.count("tdpbf16ps\t")) == (loads, 4)
    assert len(set(re.findall(r"tdpbf16ps\t.*(%tmm\d)\n", step))) == 4  # independent sums hide the latency


def test_the_prefilter_multiplies_bytes_on_the_tiles():
    assert assembly_of("amx-bf16", estimate_on_amx, "sapphirerapids").count("tdpbsud\t") >= 4
