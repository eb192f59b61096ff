"""Quantized weights in every format, and in each way that a GPU multiplies them."""

from dataclasses import replace

import pytest
import torch

from farspan.kernels.formats.matrix import MXFP4, MXFP8, NVFP4, WeightFormat
from farspan.kernels.formats.quantize import quantize
from farspan.kernels.self_check.random_weights import random_matrix
from farspan.kernels.specs import Activation

pytestmark = pytest.mark.triton

ACTIVATION = Activation(1.702, 1.5, 1.0)
FP8_BLOCKS, AWQ = WeightFormat("e4m3", 128), WeightFormat("int4", 128, "float16", has_zeros=True)
INT4 = WeightFormat("int4", 32, "bfloat16")
FORMATS = [
    MXFP8,
    MXFP4,
    NVFP4,
    FP8_BLOCKS,
    AWQ,
    INT4,
    replace(MXFP4, group=16),
    WeightFormat("e4m3", 256, "bfloat16"),
    WeightFormat("e4m3", has_row_scales=True),
    WeightFormat("int8", has_row_scales=True),
    WeightFormat("int4", has_row_scales=True),
    WeightFormat("int8", 96, has_zeros=True),
    WeightFormat("int8", 64, "float16"),
    WeightFormat("int4", 16, has_zeros=True),
]


def cases(formats, float32=()):
    weight_only = [(form, "weight-only") for form in formats]
    others = [(MXFP8, "block-scaled"), (MXFP4, "block-scaled"), *((form, "float32") for form in float32)]
    return pytest.mark.parametrize(("form", "method"), weight_only + others, ids=lambda it: str(it).replace(" ", "-"))


@pytest.fixture
def ops(triton_device, form, method):
    from farspan.kernels.triton.backend import TritonOps
    from farspan.kernels.triton.runtime.chip import chip_of

    torch.manual_seed(0)
    chip = chip_of(triton_device)
    if triton_device.type == "cpu" and method != "weight-only":
        chip = replace(chip, arch="sm_100")
    ops = TritonOps(triton_device, torch.float32 if method == "float32" else torch.bfloat16, chip)
    if triton_device.type == "cuda" and ops.quantizes_activations(form) != (method == "block-scaled"):
        pytest.skip(f"{chip.arch} does not multiply {form} this way")
    assert ops.quantizes_activations(form) == (method == "block-scaled") and method in ops.matmul_method(form)
    return ops


def matrix(form, outputs, inputs):
    return random_matrix(form, outputs, inputs, torch.default_generator)


def activations(ops, *shape):
    return torch.randn(shape, device=ops.device).to(ops.dtype)


def awkward_inputs(form, least=288):
    """An odd number of groups, so that the last step is short in any tile that holds several."""
    unit = max(32, form.group)
    return (least // unit | 1) * unit


def error(got, want):
    return (got.double().cpu() - want.cpu()).norm() / want.norm().cpu()


@cases(FORMATS, float32=[NVFP4, AWQ, FORMATS[-3]])
def test_linear_multiplies_the_stored_values_whatever_the_tile(ops, form):
    weight = matrix(form, 67, awkward_inputs(form, 400))
    x, packed = activations(ops, 130, weight.shape[1]), ops.pack_linear(weight)
    seen = quantize(x, MXFP8).dequantize() if ops.quantizes_activations(form) else x
    whole = ops.linear(x, packed, torch.float32)
    assert packed.nbytes == 67 * form.row_bytes(weight.shape[1])
    assert error(whole, seen.double().cpu() @ weight.dequantize(torch.float64).T) < 5e-5  # BF16 weights give 2e-3
    for rows in (0, 1):
        assert torch.equal(ops.linear(x[:rows], packed, torch.float32), whole[:rows])
    ops.chip = replace(ops.chip, num_sms=1)  # so that these sizes take the largest tile
    assert torch.equal(ops.linear(x, packed, torch.float32), whole)


@cases(FORMATS)
def test_every_code_is_exact_in_products_and_embeddings(ops, form):
    table = matrix(form, 256, max(32, form.group))
    table.codes[:, 0] = torch.arange(256)
    want, packed = table.dequantize(), ops.pack_linear(table)
    want[want.isnan().any(dim=1)] = torch.nan  # a NaN spoils its row's sum
    got = ops.linear(torch.eye(2, table.shape[1], dtype=ops.dtype, device=ops.device), packed, torch.float32)
    torch.testing.assert_close(got.cpu(), want.T[:2], rtol=0, atol=0, equal_nan=True)

    table, ids = matrix(form, 9, awkward_inputs(form, 1300)), torch.tensor([8, 0, 3, 8])
    got = ops.embed(ids.to(ops.device), ops.pack_linear(table), 12.0)
    assert torch.equal(got.cpu(), table.dequantize()[ids] * 12.0)


@cases([NVFP4, FP8_BLOCKS, AWQ, INT4])
def test_experts_match_the_reference_whatever_the_batch(ops, reference, form):
    hidden, width = awkward_inputs(form, 96), max(32, form.group)
    ours, theirs = (it.new_experts(3, hidden, width, form, form) for it in (ops, reference))
    for index in range(3):
        matrices = matrix(form, width, hidden), matrix(form, width, hidden), matrix(form, hidden, width)
        ops.set_expert(ours, index, *matrices)
        reference.set_expert(theirs, index, *matrices)
    x, weights = activations(ops, 40, hidden), torch.rand(40, 2, device=ops.device)
    ids = torch.rand(40, 3, device=ops.device).topk(2).indices.int()
    whole = ops.moe(x, ours, ids, weights, ACTIVATION)
    assert error(whole, reference.moe(x, theirs, ids, weights, ACTIVATION)) < (
        0.07 if ops.quantizes_activations(form) else 0.01
    )
    assert torch.equal(ops.moe(x[:1], ours, ids[:1], weights[:1], ACTIVATION), whole[:1])


@pytest.mark.parametrize(("form", "method"), [(NVFP4, "weight-only")])
@pytest.mark.parametrize("down_format", [None, INT4], ids=["plain", "int4"])
def test_an_mlp_mixes_formats(ops, reference, form, down_format):
    down = matrix(INT4, 96, 32)
    matrices = matrix(form, 32, 96), matrix(form, 32, 96), down if down_format else down.dequantize(ops.dtype)
    x, results = activations(ops, 3, 96), []
    for backend in (ops, reference):
        mlp = backend.new_experts(1, 96, 32, form, down_format)
        backend.set_expert(mlp, 0, *matrices)
        results.append(backend.mlp(x, mlp, ACTIVATION))
    assert error(*results) < 0.01
