"""The towers' CPU kernels on every instruction set and thread count, across their rounds."""

import functools

import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.cpu.vision import attention as cpu_attention
from farspan.kernels.cpu.vision.attention_routine import attend
from farspan.kernels.interface.vision import Affine
from farspan.kernels.reference.vision import ReferenceVision
from farspan.kernels.specs import FP8
from tests.support.assembly import assembly_of
from tests.support.kernels import assert_close, randn


@pytest.fixture(params=available_instruction_sets())
def ops(request):
    torch.manual_seed(0)
    return CpuOps(torch.float32, request.param, threads=1)


def with_threads(ops, threads):
    return CpuOps(ops.dtype, ops.isa.name, threads).vision


def test_bfloat16_weights_are_summed_in_float32(ops):
    narrow = CpuOps(torch.bfloat16, ops.isa.name)
    x, weight, bias = randn(narrow, 200, 832), randn(narrow, 256, 832), torch.randn(256)
    got, want = (it.vision.affine(x, Affine(it.pack_linear(weight, it.dtype), bias)) for it in (narrow, ops))
    assert_close(ops, got, want)
    fastest = narrow.vision.affine(x, Affine(narrow.pack_linear(weight), bias))
    assert (fastest - want).norm() < (2e-4 if narrow.isa.bf16_product == "int16" else 1e-5) * want.norm()


def test_attention_is_the_same_on_any_number_of_threads(ops, reference):
    projected, cos_sin = randn(ops, 263, 3 * 2 * 80), torch.rand(263, 78)
    ops.vision.attention(torch.full((300, 3 * 2 * 80), torch.nan), 2)  # stays in the workspace
    got = ops.vision.attention(projected, 2, cos_sin)
    assert_close(ops, got, reference.vision.attention(projected, 2, cos_sin))
    assert torch.equal(with_threads(ops, 3).attention(projected, 2, cos_sin), got)


@pytest.mark.parametrize("name", [it for it in available_instruction_sets() if it.startswith(("amx", "avx512-int16"))])
@pytest.mark.parametrize(("rows", "head_dim"), [(1, 64), (128, 16), (385, 80), (20, 72)])
def test_bfloat16_attention_crosses_pages_and_groups_whatever_the_cache_holds(name, rows, head_dim):
    ops = CpuOps(torch.bfloat16, name, threads=1, cache_dtype=FP8)
    projected, cos_sin = randn(ops, rows, 3 * 2 * head_dim), torch.rand(rows, head_dim - 2)
    got = ops.vision.attention(projected, 2, cos_sin)
    assert_close(ops, got, ReferenceVision().attention(projected, 2, cos_sin))
    assert torch.equal(with_threads(ops, 3).attention(projected, 2, cos_sin), got)


def test_heads_that_take_several_rounds_are_what_each_is_alone():
    vision, rows, head_dim = CpuOps(torch.float32).vision, 66, 128
    heads = cpu_attention.GATHERED_BYTES // (2 * rows * head_dim * 4) + 2
    projected = torch.randn(rows, 3, heads, head_dim)
    got = vision.attention(projected.flatten(1), heads).view(rows, heads, head_dim)
    for head in (0, heads - 3, heads - 2, heads - 1):
        assert torch.equal(got[:, head], vision.attention(projected[:, :, head].flatten(1).contiguous(), 1))


@pytest.mark.parametrize(
    ("name", "processor", "instruction"), [("avx512", "skylake-avx512", "ps\t%zmm"), ("neon", "neoverse-n1", "fmla\tv")]
)
def test_routines_compile_to_the_instructions_of_other_processors(name, processor, instruction):
    assert assembly_of(name, functools.partial(attend, head_dim=80), processor).count(instruction) >= 48
