"""MXFP8 weights in every way that a back end multiplies them."""

from dataclasses import replace

import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.formats.matrix import MXFP8
from farspan.kernels.formats.quantize import quantize
from farspan.kernels.specs import Activation
from tests.support.kernels import assert_close, assert_same, every_code, randn, random_mxfp8, random_mxfp8_experts

ACTIVATION = Activation(1.702, 1.5, 1.0)
FASTEST, *OTHER_SETS = available_instruction_sets()


@pytest.fixture(
    params=[
        f"{FASTEST} shifted",
        f"{FASTEST} widened",
        *(f"{isa} {'shifted' if 'emulated' in isa else 'widened'}" for isa in OTHER_SETS),
        pytest.param("triton float32", marks=pytest.mark.gpu),
        pytest.param("triton weight-only", marks=pytest.mark.triton),
        pytest.param("triton block-scaled", marks=pytest.mark.triton),
    ]
)
def ops(request, triton_device):
    backend, method = request.param.split()
    torch.manual_seed(0)
    if backend != "triton":
        return CpuOps(torch.bfloat16, backend, shift_codes=method == "shifted")
    from farspan.kernels.triton.backend import TritonOps
    from farspan.kernels.triton.runtime.chip import chip_of

    chip, dtype = chip_of(triton_device), torch.float32 if method == "float32" else torch.bfloat16
    if triton_device.type == "cpu":
        chip, dtype = replace(chip, arch="sm_100" if method == "block-scaled" else "sm_90"), torch.float16
    ops = TritonOps(triton_device, dtype, chip)
    if method != "float32" and not ops.matmul_method(MXFP8).startswith(method):
        pytest.skip(f"{chip.arch} does not multiply this way")
    return ops


def quantizes_rows(ops):
    return ops.quantizes_activations(MXFP8)


def assert_near(ops, got, want):
    """For two products in a row, each of which may have quantized its rows."""
    if quantizes_rows(ops):
        assert got.shape == want.shape and (got - want).norm() <= 0.07 * want.norm()
    else:
        assert_close(ops, got, want)


@pytest.mark.parametrize(
    ("rows", "out_features", "in_features"), [(0, 16, 32), (1, 1, 32), (1, 215, 576), (7, 129, 1056), (200, 70, 256)]
)
def test_linear_matches_the_reference(ops, reference, rows, out_features, in_features):
    x, weight = randn(ops, rows, in_features), random_mxfp8(out_features, in_features)
    x[:, :32] *= 8
    seen = quantize(x, MXFP8).dequantize() if quantizes_rows(ops) else x
    got = ops.linear(x, ops.pack_linear(weight), torch.float32)
    torch.testing.assert_close(got, reference.linear(seen, reference.pack_linear(weight)), rtol=1e-4, atol=1e-3)


def test_linear_gives_a_row_the_same_bits_in_any_batch(ops):
    x, packed = randn(ops, 200, 1120), ops.pack_linear(random_mxfp8(136, 1120))
    whole = ops.linear(x, packed, torch.float32)
    for rows in (*range(1, 8), 17, 65) if isinstance(ops, CpuOps) else (1, 17, 65):
        assert torch.equal(ops.linear(x[-rows:].clone(), packed, torch.float32), whole[-rows:])


def test_embed_is_exact_for_every_code_and_extreme_scales(ops):
    table = every_code([0, 1, 9, 127, 246, 247, 254, 255])
    ids = torch.randperm(table.shape[0])
    assert_same(ops.embed(ids.to(ops.device), ops.pack_linear(table)), table.dequantize()[ids])
    table, ids = random_mxfp8(131, 1120), torch.tensor([130, 0, 64, 63, 64, 17])
    assert_same(ops.embed(ids.to(ops.device), ops.pack_linear(table), 12.0), table.dequantize()[ids] * 12.0)


@pytest.mark.parametrize("with_nan", [False, True])
def test_products_are_exact_for_every_code(ops, with_nan):
    """The scales reach as far as the type in which a GPU multiplies holds every weight."""
    if ops.matmul_method(MXFP8).startswith("widened to BF16"):  # AMX takes subnormal numbers for zero
        groups = [[10, 127, 196], [197], [246]]
    elif isinstance(ops, CpuOps):
        groups = [[0, 1, 9, 127, 196], [197], [246, 247, 254]]
    else:
        groups = [[112, 127, 134] if ops.dtype == torch.float16 else [10, 127, 246]]
    for scales in groups:
        matrix = every_code(scales + [255] * with_nan)
        if not with_nan:
            matrix.codes.masked_fill_(matrix.codes & 127 == 127, 0)
        got = ops.linear(randn(ops, 1, 32).fill_(1), ops.pack_linear(matrix), torch.float32)
        assert_same(got[0], matrix.dequantize().sum(dim=1))


@pytest.mark.parametrize(("rows", "hidden_size", "width"), [(0, 32, 32), (1, 96, 32), (19, 128, 288)])
def test_mlp_matches_the_reference(ops, reference, rows, hidden_size, width):
    ours, theirs = random_mxfp8_experts([ops, reference], 1, hidden_size, width)
    x = randn(ops, rows, hidden_size)
    assert_near(ops, ops.mlp(x, ours, ACTIVATION), reference.mlp(x, theirs, ACTIVATION))


def test_moe_matches_the_reference_and_ignores_the_batch(ops, reference):
    ours, theirs = random_mxfp8_experts([ops, reference], 4, 160, 96)
    x, weights = randn(ops, 150, 160), torch.rand(150, 2, device=ops.device)
    ids = torch.rand(150, 4, device=ops.device).topk(2).indices.int()
    whole = ops.moe(x, ours, ids, weights, ACTIVATION)
    assert_near(ops, whole, reference.moe(x, theirs, ids, weights, ACTIVATION))
    for rows in (slice(149, 150), slice(5, 12)):
        part = ops.moe(x[rows].clone(), ours, ids[rows].clone(), weights[rows].clone(), ACTIVATION)
        assert torch.equal(part, whole[rows])


def test_nan_spoils_only_the_rows_that_meet_it(ops):
    (experts,) = random_mxfp8_experts([ops], 2, 64, 32)
    x, weights = randn(ops, 3, 64), torch.ones(3, 1, device=ops.device)
    ids = torch.tensor([[0], [1], [0]], dtype=torch.int32, device=ops.device)
    clean = ops.moe(x, experts, ids, weights, ACTIVATION)
    gate = random_mxfp8(32, 64)
    gate.codes[7, 41], x[2, 5] = 0xFF, torch.nan
    ops.set_expert(experts, 1, gate, random_mxfp8(32, 64), random_mxfp8(64, 32))
    got = ops.moe(x, experts, ids, weights, ACTIVATION)
    assert torch.equal(got[0], clean[0]) and got[1:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_back_end_quantizes_to_the_same_bits(ops, dtype):
    weight = (torch.randn(280, 320) * 2.0 ** (torch.arange(-150, 130)[:, None] - 16 * torch.rand(320)).double()).to(
        dtype
    )
    weight[100, 7], weight[101, 40], weight[102] = torch.nan, -torch.inf, 0
    for source in (weight, weight[:, 32:96]):
        got, want = ops.quantize(source, MXFP8), quantize(source, MXFP8)
        assert_same(got.scales, want.scales)
        assert_same(got.dequantize(torch.float64), want.dequantize(torch.float64))


def test_weights_take_33_bytes_for_32(ops):
    assert ops.pack_linear(random_mxfp8(128, 64)).nbytes == 128 * 2 * 33
    assert ops.new_experts(5, 128, 64, MXFP8, MXFP8).nbytes == 5 * 3 * 128 * 2 * 33


def test_a_stack_refuses_matrices_of_the_other_kind(ops):
    plain, quantized = torch.ones(32, 32), random_mxfp8(32, 32)
    with pytest.raises(ValueError, match="takes MXFP8 gate"):
        ops.set_expert(ops.new_experts(1, 32, 32, MXFP8, MXFP8), 0, quantized, plain, quantized)
    with pytest.raises(ValueError, match="unquantized down"):
        ops.set_expert(ops.new_experts(1, 32, 32), 0, plain, plain, quantized)
    with pytest.raises(ValueError, match="multiple of 32"):
        ops.new_experts(1, 32, 48, MXFP8, MXFP8)
