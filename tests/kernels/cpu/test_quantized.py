"""Quantized weights on the CPU. Each kind of product meets each kind of code, and each instruction set a few."""

from dataclasses import replace

import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.cpu.gemm.select import WeightLayouts
from farspan.kernels.cpu.runtime.graph import CpuGraph
from farspan.kernels.cpu.runtime.isa import instruction_set
from farspan.kernels.formats.matrix import MXFP4, MXFP8, NVFP4, QuantizedMatrix, WeightFormat
from farspan.kernels.formats.quantize import ON_LOAD, quantize
from farspan.kernels.self_check.comparison import relative_error
from farspan.kernels.self_check.random_weights import random_matrix
from farspan.kernels.specs import Activation
from tests.support.assembly import assembly_of
from tests.support.kernels import assert_same

FORMATS = ON_LOAD | {
    "NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "fp8-blocks": WeightFormat("e4m3", 128, "float32"),
    "int4-zeros-96": WeightFormat("int4", 96, "bfloat16", has_zeros=True),
    "int4-16": WeightFormat("int4", 16, "float16"),
    "int8-zeros-row": WeightFormat("int8", 1152, "float32", has_zeros=True),
    "int8-row": WeightFormat("int8", has_row_scales=True),
}
CASES = {
    "avx512-int16": ["int8", "int4", "NVFP4", "fp8-blocks"],
    "avx512": ["MXFP4"],
    "avx2-int16": ["int4", "nvfp4", "int4-zeros-96", "int8-row"],
    "avx2": ["fp8"],
    "neon": ["NVFP4", "fp8-blocks", "int4-zeros-96"],
    "portable": ["NVFP4", "int4-16"],
    "amx-bf16": ["int8", "int4", "NVFP4", "MXFP4", "fp8", "fp8-blocks", "int4-16", "int8-zeros-row"],
    "amx-bf16-emulated": ["int4", "NVFP4", "fp8", "fp8-blocks", "int4-16", "int8-zeros-row"],
    "avx512-bf16": ["int4", "NVFP4"],
}
ACTIVATION = Activation(1.702, 7.0, 1.0)
INPUTS = 1152  # past a chunk of 1,024, and it ends in half a block of 256


@pytest.fixture(
    params=[(isa, name) for isa in available_instruction_sets() for name in CASES.get(isa, [])], ids="-".join
)
def case(request):
    isa, name = request.param
    torch.manual_seed(0)
    return CpuOps(torch.bfloat16, isa), FORMATS[name]


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps(torch.bfloat16)


def matrix_of(form, outputs, inputs):
    return random_matrix(form, outputs, inputs, torch.default_generator)


def as_rounded(ops, form, x):
    """The activations that the product sees, and how far it may then be from float64's."""
    if ops.quantizes_activations(form):
        groups = x.unflatten(1, (-1, form.group))
        units = groups.abs().amax(dim=2, keepdim=True) * (1 / 127)
        return ((groups.double() * (1 / units)).round() * units).flatten(1), 1e-5
    return x.double(), 2e-4 if "fixed point" in ops.matmul_method(form) else 1e-6


def test_a_product_is_right_and_the_same_in_every_tile_shape(case):
    ops, form = case
    matrix, x = matrix_of(form, 215, INPUTS), torch.randn(200, INPUTS).bfloat16().float()
    x[:, 40] *= 16
    packed, (seen, tolerance) = ops.pack_linear(matrix), as_rounded(ops, form, x)
    whole = ops.linear(x, packed)
    assert relative_error(whole, seen @ matrix.dequantize(torch.float64).T) < tolerance
    for rows in (*range(1, 20), 31, 32, 33, 36):
        assert torch.equal(ops.linear(x[-rows:], packed), whole[-rows:])
    assert torch.equal(CpuOps(ops.dtype, ops.isa.name, threads=3).linear(x, packed), whole)
    assert packed.nbytes == ops.layouts.matrix_bytes(215, INPUTS, form) < 1.2 * matrix.nbytes


def test_embeddings_are_exact_for_every_code(case):
    ops, form = case
    table, ids = matrix_of(form, 37, INPUTS), torch.randperm(37)
    table.codes[:, :256] = torch.arange(256)
    if form.code == "e4m3":
        table.codes[:, 127:256:128] = 0  # NaN
    if form.group and form.scale in ("e8m0", "e4m3", "float16"):  # the smallest, which are subnormal
        table.scales.view(torch.uint8)[5:8] = 0
        table.scales.view(torch.uint8)[6:8, :: table.scales.itemsize] = torch.tensor([[1], [7]], dtype=torch.uint8)
    assert_same(ops.embed(ids, ops.pack_linear(table), 12.0), table.dequantize()[ids] * 12.0)


def test_the_largest_sums_do_not_overflow(case):
    ops, form = case
    matrix, x = matrix_of(form, 16, INPUTS), torch.ones(32, INPUTS)
    matrix.codes[:8], matrix.codes[8:] = {"e4m3": (0x7E, 0xFE), "e2m1": (0x77, 0xFF)}.get(form.code, (0xFF, 0))
    if form.group:
        matrix.scales[:] = matrix.scales[0, 0].clone()
    x[1::2] = -1
    for rows in (x[:2], x):
        assert relative_error(ops.linear(rows, ops.pack_linear(matrix)), rows @ matrix.dequantize().T) < 2e-4


def test_what_is_not_finite_spoils_only_its_own_row_or_column(case):
    ops, form = case
    matrix, x = matrix_of(form, 20, INPUTS), torch.randn(14, INPUTS)
    x[1] = 0
    want = ops.linear(x, ops.pack_linear(matrix))
    assert not want[1].any()
    want[3] = want[:, 17] = x[3, 1100] = torch.nan
    if form.code == "e4m3":
        matrix.codes[17, 1101] = 0xFF
    elif form.group:
        matrix.scales[17, -1] = torch.nan if matrix.scales.is_floating_point() else 0xFF
    else:
        matrix.row_scales[17] = torch.nan
    assert_same(ops.linear(x, ops.pack_linear(matrix)), want)


def test_a_tied_head_does_not_round_to_int8(ops):
    matrix, x = matrix_of(FORMATS["int8"], 33, 96), torch.randn(5, 96).bfloat16().float()
    assert relative_error(ops.linear(x, ops.pack_linear(matrix, ops.dtype)), x @ matrix.dequantize().T) < 2e-4


def test_float32_rounds_no_activation():
    ops, form = CpuOps(torch.float32), FORMATS["int4"]
    matrix, x = matrix_of(form, 33, 96), torch.randn(5, 96)
    assert not ops.quantizes_activations(form)
    assert (
        relative_error(ops.linear(x, ops.pack_linear(matrix)), x.double() @ matrix.dequantize(torch.float64).T) < 1e-6
    )


@pytest.mark.parametrize(
    ("gate_up", "down"), [("int4", "int4"), ("int4", "int8"), ("NVFP4", "NVFP4"), ("fp8-blocks", None), (None, "mxfp8")]
)
def test_experts_of_any_two_formats_match_the_reference_and_ignore_the_batch(ops, reference, gate_up, down):
    forms, (hidden, width) = (FORMATS.get(gate_up), FORMATS.get(down)), (256, 160)
    ours, theirs = (backend.new_experts(3, hidden, width, *forms) for backend in (ops, reference))
    for index in range(3):
        shapes = (forms[0], width, hidden), (forms[0], width, hidden), (forms[1], hidden, width)
        matrices = [matrix_of(form, *shape) if form else torch.randn(shape).bfloat16() / 16 for form, *shape in shapes]
        ops.set_expert(ours, index, *matrices)
        reference.set_expert(theirs, index, *matrices)
    x, weights, ids = torch.randn(300, hidden), torch.rand(300, 2), torch.rand(300, 3).topk(2).indices.int()
    whole = ops.moe(x, ours, ids, weights, ACTIVATION)
    assert relative_error(whole, reference.moe(x, theirs, ids, weights, ACTIVATION)) < 0.02
    for rows in (slice(0, 1), slice(5, 12), slice(270, 300)):
        assert torch.equal(ops.moe(x[rows], ours, ids[rows], weights[rows], ACTIVATION), whole[rows])
    sizes = ops.layouts.matrix_bytes
    assert ours.nbytes == 3 * (2 * sizes(width, hidden, forms[0]) + sizes(hidden, width, forms[1]))


def test_a_graph_replays_quantized_products_and_their_joins(ops):
    table, other = (ops.pack_linear(matrix_of(FORMATS[name], 40, 64)) for name in ("int8", "NVFP4"))
    ids = torch.tensor([3, 39, 0])

    def forward():
        first, second = (ops.linear(ops.embed(ids, table), weight) for weight in (table, other))
        return first, second, ops.concatenate([ops.add(first, second), first, ops.embed(ids, other)])

    graph = CpuGraph(forward)
    graph()
    ids.copy_(torch.tensor([7, 8, 21]))
    first, second, _ = forward()
    assert torch.equal(graph()[2], torch.cat([first + second, first, ops.embed(ids, other)], dim=1))


def test_a_matrix_that_the_kernels_cannot_step_through_is_refused(ops):
    with pytest.raises(ValueError, match="multiple of 32, not 48"):
        ops.pack_linear(QuantizedMatrix.zero(NVFP4, (4, 48)))
    with pytest.raises(ValueError, match="multiple of 32, not 48"):
        ops.new_experts(1, 32, 48, MXFP8, MXFP8)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, torch.bfloat16) for form in ON_LOAD.values() if form != MXFP8),
        (replace(ON_LOAD["int8"], group=16), torch.float32),
    ],
    ids=str,
)
def test_quantizing_has_the_error_of_plain_torch(ops, form, dtype):
    weight = (torch.randn(130, 352) * torch.randn(130, 352).exp() * torch.logspace(-8, 5, 130)[:, None]).to(dtype)
    weight[100, 7], weight[101, 40], weight[102] = torch.nan, -torch.inf, 0
    source = weight[:, 32:]
    got, want = (it.dequantize(torch.float64) - source for it in (ops.quantize(source, form), quantize(source, form)))
    assert torch.equal(got.isnan(), want.isnan()) and not got[102].any()
    torch.testing.assert_close(got.nan_to_num().norm(dim=1), want.nan_to_num().norm(dim=1), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("isa", "processor", "name", "many_rows", "instructions"),
    [
        ("neon", "neoverse-n1", "NVFP4", False, ["tbl\t", "fmla\tv"]),
        ("portable", "x86-64", "NVFP4", False, ["mulps"]),
        ("avx2-int16", "znver3", "nvfp4", False, ["vpshufb", "vpmaddubsw"]),
        ("amx-bf16", "sapphirerapids", "int8", True, ["tdpbsud"]),
        ("amx-bf16", "sapphirerapids", "fp8-blocks", False, ["tdpbf16ps"]),
    ],
)
def test_tiles_compile_for_other_processors(isa, processor, name, many_rows, instructions):
    gemm = WeightLayouts(instruction_set(isa), torch.bfloat16).gemm(FORMATS[name])
    assembly = assembly_of(isa, (gemm.for_many_rows if many_rows else gemm).tiles[0], processor)
    assert all(instruction in assembly for instruction in instructions) and "__extendhfsf2" not in assembly
