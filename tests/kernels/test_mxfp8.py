"""The format itself, against its definition in plain Python."""

import math

import pytest
import torch

from farspan.kernels.formats.mxfp8 import Mxfp8Matrix, concatenate, dequantize, quantize, to_fp8, zeros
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
    matrix = Mxfp8Matrix(byte.expand(256, 256).view(FP8), byte[:, None].expand(256, 8))
    want = torch.tensor([[value_of(code, scale) for code in range(256)] for scale in range(256)], dtype=torch.float64)
    assert_same(dequantize(matrix, dtype).double(), want.where(~(want.abs() > torch.finfo(dtype).max), want * math.inf))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_quantizing_takes_the_smallest_scale_and_the_nearest_code(dtype):
    torch.manual_seed(0)
    weight = (torch.randn(254, 64) * 2.0 ** torch.arange(-130, 124).double()[:, None]).to(dtype)
    weight[130, :32], weight[131, 0], weight[132, 0] = 0, 448, 450
    before, matrix = weight.clone(), quantize(weight)
    assert torch.equal(weight, before)
    blocks = weight.double().unflatten(1, (2, 32)) / 2.0 ** (matrix.scales.double() - 127)[..., None]
    largest = blocks.abs().amax(dim=2)
    assert (largest <= 448).all() and ((largest > 224) | (matrix.scales == 0)).all()
    grid = torch.tensor([value_of(code) for code in range(127)])
    nearest = (blocks.flatten(1).abs()[..., None] - grid).abs().amin(dim=2)
    assert torch.equal((matrix.codes.double() - blocks.flatten(1)).abs(), nearest)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_its_block_alone(bad):
    weight = torch.ones(2, 64)
    weight[1, 40] = bad
    want = torch.ones(2, 64)
    want[1, 32:] = math.nan
    assert_same(dequantize(quantize(weight)), want)


def test_cutting_before_or_after_quantizing_is_the_same(monkeypatch):
    monkeypatch.setattr("farspan.kernels.formats.mxfp8._VALUES_AT_ONCE", 7 * 288)
    torch.manual_seed(0)
    weight = torch.randn(300, 288)
    whole = quantize(weight)
    for dim, size in enumerate((100, 96)):
        parts = [quantize(part) for part in weight.split(size, dim)]
        assert_same(dequantize(concatenate(parts, dim)), dequantize(whole))
        assert_same(dequantize(whole.narrow(dim, size, size)), dequantize(parts[1]))
    assert not dequantize(zeros(3, 64)).any()


def test_what_is_not_mxfp8_is_refused():
    matrix = zeros(4, 64)
    with pytest.raises(ValueError, match=r"multiple of 32, not shape \(4, 40\)"):
        quantize(torch.ones(4, 40))
    with pytest.raises(ValueError, match=r"scales of shape \(4, 2\), not \(2, 4\)"):
        Mxfp8Matrix(matrix.codes, matrix.scales.T)
    with pytest.raises(ValueError, match=r"uint8 scales.*float32"):
        Mxfp8Matrix(matrix.codes, matrix.scales.float())
    with pytest.raises(ValueError, match="multiples of 32, not 16 to 48"):
        matrix.narrow(1, 16, 32)


def test_the_cache_rounding_saturates():
    got = to_fp8(torch.tensor([1e9, -math.inf, 465.0, math.nan, 17.0, 19.0, 2.0**-10])).float()
    assert_same(got, torch.tensor([448.0, -448.0, 448.0, math.nan, 16.0, 20.0, 0.0]))
