"""The formats and their quantizers, against plain Python and compressed-tensors."""

import math

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, dequantize, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from farspan.kernels.formats.matrix import MXFP4, MXFP8, NVFP4, QuantizedMatrix, WeightFormat, concatenate
from farspan.kernels.formats.quantize import ON_LOAD, quantize, to_fp8
from farspan.kernels.self_check.random_weights import random_matrix
from farspan.kernels.specs import FP8
from tests.support.kernels import assert_same


def value_of(code, scale=127):
    exponent, mantissa = code >> 3 & 15, code & 7
    if code & 127 == 127 or scale == 255:
        return math.nan
    size = math.ldexp(8 + mantissa, exponent - 10) if exponent else math.ldexp(mantissa, -9)
    return math.ldexp(-size if code & 128 else size, scale - 127)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_every_code_under_every_scale_is_exact(dtype):
    byte = torch.arange(256, dtype=torch.uint8)
    matrix = QuantizedMatrix(MXFP8, byte.expand(256, 256), byte[:, None].expand(256, 8))
    want = torch.tensor([[value_of(code, scale) for code in range(256)] for scale in range(256)], dtype=torch.float64)
    assert_same(matrix.dequantize(dtype).double(), want.where(~(want.abs() > torch.finfo(dtype).max), want * math.inf))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_quantizing_takes_the_smallest_scale_and_the_nearest_code(dtype):
    torch.manual_seed(0)
    weight = (torch.randn(254, 64) * 2.0 ** torch.arange(-130, 124).double()[:, None]).to(dtype)
    weight[130, :32], weight[131, 0], weight[132, 0] = 0, 448, 450
    before, matrix = weight.clone(), quantize(weight, MXFP8)
    assert torch.equal(weight, before)
    blocks = weight.double().unflatten(1, (2, 32)) / 2.0 ** (matrix.scales.double() - 127)[..., None]
    largest = blocks.abs().amax(dim=2)
    assert (largest <= 448).all() and ((largest > 224) | (matrix.scales == 0)).all()
    grid = torch.tensor([value_of(code) for code in range(127)])
    nearest = (blocks.flatten(1).abs()[..., None] - grid).abs().amin(dim=2)
    assert torch.equal((matrix.codes.view(FP8).double() - blocks.flatten(1)).abs(), nearest)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_its_block_alone(bad):
    weight = torch.ones(2, 64)
    weight[1, 40] = bad
    want = torch.ones(2, 64)
    want[1, 32:] = math.nan
    assert_same(quantize(weight, MXFP8).dequantize(), want)


def library_args(form):
    is_nvfp4 = form.code == "e2m1" and form.has_row_scales
    grouping = {"strategy": "tensor_group" if is_nvfp4 else "group", "group_size": form.group}
    return QuantizationArgs(
        num_bits=form.bits,
        type="int" if form.is_integer else "float",
        scale_dtype=FP8 if is_nvfp4 else None,
        **(grouping if form.group else {"strategy": "channel"}),
    )


def library_values(matrix):
    form, shape, zeros = matrix.format, matrix.shape, matrix.zeros
    if form.is_integer:
        codes = unpack_from_int32(matrix.codes.view(torch.int32), form.bits, shape)
        zeros = None if zeros is None else (zeros.int() - (1 << form.bits - 1)).to(torch.int8)
    else:
        codes = matrix.codes.view(FP8) if form.bits == 8 else unpack_fp4_from_uint8(matrix.codes, *shape, torch.float32)
    if not form.group:
        return dequantize(codes, matrix.row_scales, args=library_args(form))
    scales = matrix.scales.view({"e8m0": torch.float8_e8m0fnu, "e4m3": FP8}.get(form.scale, matrix.scales.dtype))
    values = dequantize(codes, scales.float(), zeros, library_args(form))
    return values * matrix.row_scales if form.has_row_scales else values


@pytest.mark.parametrize(
    "form",
    [
        *ON_LOAD.values(),
        MXFP4,
        WeightFormat("e4m3", 128, "bfloat16"),
        WeightFormat("int4", 64, "float32", has_zeros=True),
        WeightFormat("int8", 16, "bfloat16", has_zeros=True),
        WeightFormat("int8", has_row_scales=True),
    ],
    ids=str,
)
def test_values_are_those_of_compressed_tensors(form):
    matrix = random_matrix(form, 9, 256, torch.Generator().manual_seed(0))
    assert_same(matrix.dequantize(), library_values(matrix))


@pytest.mark.parametrize("name", ["int8", "int4", "nvfp4", "fp8"])
def test_scales_chosen_by_least_error_beat_those_chosen_by_the_largest_value(name):
    torch.manual_seed(0)
    form, weight = ON_LOAD[name], torch.randn(64, 512) * 0.02
    low, high = weight.unflatten(1, (-1, form.group or 512)).aminmax(dim=2)
    whole = generate_gparam(low.min(), high.max()) if name == "nvfp4" else None
    scales, zeros = calculate_qparams(low, high, library_args(form), whole)
    theirs = fake_quantize(weight, scales, zeros, library_args(form), global_scale=whole)
    assert (library_values(quantize(weight, form)) - weight).norm() < 0.97 * (theirs - weight).norm()


@pytest.mark.parametrize("name", ON_LOAD)
def test_cutting_before_or_after_quantizing_is_the_same(monkeypatch, name):
    """A row's own scale depends on all its inputs, so such a format is cut only between rows."""
    monkeypatch.setattr("farspan.kernels.formats.quantize._VALUES_AT_ONCE", 7 * 288)
    torch.manual_seed(0)
    form, weight = ON_LOAD[name], torch.randn(30, 288)
    whole = quantize(weight, form)
    for dim, size in enumerate((10,) if form.has_row_scales else (10, 96)):
        parts = [quantize(part, form) for part in weight.split(size, dim)]
        assert_same(concatenate(parts, dim).dequantize(), whole.dequantize())
        assert_same(whole.narrow(dim, size, size).dequantize(), parts[1].dequantize())
    assert_same(whole.regroup(16).dequantize(), whole.dequantize())
    assert not QuantizedMatrix.zero(form, (3, 64)).dequantize().any()


def test_parts_that_do_not_fit_their_format_are_refused():
    matrix = QuantizedMatrix.zero(MXFP8, (4, 64))
    with pytest.raises(ValueError, match=r"multiple of 32, not \(4, 40\)"):
        quantize(torch.ones(4, 40), MXFP8)
    for scales in (matrix.scales.T, matrix.scales.float(), None):
        with pytest.raises(ValueError, match=r"MXFP8 of shape \(4, 64\) needs the parts"):
            QuantizedMatrix(MXFP8, matrix.codes, scales)
    with pytest.raises(ValueError, match="multiples of 32, not 16 to 48"):
        matrix.narrow(1, 16, 32)
    with pytest.raises(ValueError, match="different formats"):
        concatenate([matrix, QuantizedMatrix.zero(NVFP4, (4, 64))])


def test_the_cache_rounding_saturates():
    got = to_fp8(torch.tensor([1e9, -math.inf, 465.0, math.nan, 17.0, 19.0, 2.0**-10])).float()
    assert_same(got, torch.tensor([448.0, -448.0, 448.0, math.nan, 16.0, 20.0, 0.0]))
