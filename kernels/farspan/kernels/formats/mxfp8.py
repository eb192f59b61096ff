"""MXFP8 matrices: an E4M3 code for each weight, and a power of two that every 32 inputs of a row share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.specs import FP8, FP8_MAX

BLOCK = 32
"""Consecutive inputs that share a scale."""

NAN_SCALE = 255
_VALUES_AT_ONCE = 1 << 24  # bounds the temporaries


@dataclass(frozen=True, slots=True)
class Mxfp8Matrix:
    """An MXFP8 matrix: [row, i] is `codes[row, i] * 2 ** (scales[row, i // 32] - 127)`, or NaN for a scale of 255.

    The tensors may have any strides and be on any device.
    """

    codes: Tensor  # [out, in] float8_e4m3fn
    scales: Tensor  # [out, in / 32] uint8

    def __post_init__(self) -> None:
        if self.codes.dtype != FP8 or self.scales.dtype != torch.uint8:
            raise ValueError(f"MXFP8 needs {FP8} codes and uint8 scales, not {self.codes.dtype}, {self.scales.dtype}")
        expected = scales_shape(self.codes.shape)
        if self.scales.shape != expected:
            raise ValueError(
                f"MXFP8 codes of shape {tuple(self.shape)} need scales of shape {expected}, "
                f"not {tuple(self.scales.shape)}"
            )

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def narrow(self, dim: int, start: int, length: int) -> "Mxfp8Matrix":
        """A view of some rows (`dim` 0), or of whole blocks of inputs (`dim` 1)."""
        unit = BLOCK if dim else 1
        if start % unit or length % unit:
            raise ValueError(f"MXFP8 inputs can be cut only at multiples of {BLOCK}, not {start} to {start + length}")
        return Mxfp8Matrix(
            self.codes.narrow(dim, start, length), self.scales.narrow(dim, start // unit, length // unit)
        )


Weight = Tensor | Mxfp8Matrix


def scales_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) != 2 or shape[1] % BLOCK:
        raise ValueError(f"MXFP8 needs a matrix whose inputs are a multiple of {BLOCK}, not shape {tuple(shape)}")
    return shape[0], shape[1] // BLOCK


def concatenate(parts: Sequence[Mxfp8Matrix], dim: int = 0) -> Mxfp8Matrix:
    codes = torch.cat([part.codes.view(torch.uint8) for part in parts], dim).view(FP8)
    return Mxfp8Matrix(codes, torch.cat([part.scales for part in parts], dim))


def zeros(rows: int, inputs: int, device: torch.device | None = None) -> Mxfp8Matrix:
    scales = torch.zeros(scales_shape((rows, inputs)), dtype=torch.uint8, device=device)
    return Mxfp8Matrix(scales.new_zeros(rows, inputs).view(FP8), scales)


def quantize(weight: Tensor) -> Mxfp8Matrix:
    """The nearest codes, ties to even, under the smallest scales that clip nothing. It runs on `weight`'s device.

    A block's result depends on that block alone, so it does not matter whether a matrix is sharded before or after.
    A block that holds NaN or infinity becomes NaN.
    """
    rows, blocks = scales_shape(weight.shape)
    codes, scales = weight.new_empty(rows, blocks, BLOCK, dtype=FP8), weight.new_empty(rows, blocks, dtype=torch.uint8)
    at_once = max(1, _VALUES_AT_ONCE // max(1, blocks * BLOCK))
    for first in range(0, rows, at_once):
        part = slice(first, first + at_once)
        values = weight[part].to(torch.float32, copy=True).unflatten(1, (blocks, BLOCK))
        largest = values.abs().amax(dim=2).view(torch.int32) & 0x7FFFFFFF
        # 448 is 1.75 * 2 ** 8, so the exponent goes up by one exactly when the mantissa is above 1.75.
        exponents = (((largest.clamp(max=0x7F800000) + 0x1FFFFF) >> 23) - 8).clamp_(min=0)
        values *= ((254 - exponents) << 23).view(torch.float32).unsqueeze(2)
        codes[part] = values
        scales[part] = exponents.masked_fill_(largest >= 0x7F800000, NAN_SCALE)
    return Mxfp8Matrix(codes.flatten(1), scales)


def dequantize(matrix: Mxfp8Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix's values. Exact in float64, and in float32 too, except that 2 ** 128 and more become infinite."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    factors = ((matrix.scales.long() + (1023 - 127)) << 52).view(torch.float64).to(wide)
    factors.masked_fill_(matrix.scales == NAN_SCALE, torch.nan)
    values: Tensor = matrix.codes.to(wide).unflatten(1, (factors.shape[1], BLOCK))
    return (values * factors.unsqueeze(2)).flatten(1).to(dtype)


def to_fp8(values: Tensor) -> Tensor:
    """What an fp8 cache holds for `values`: the nearest codes, ties to even, saturating at 448. NaN stays NaN."""
    return values.float().clamp(-FP8_MAX, FP8_MAX).to(FP8)
