"""Quantizes weights as they are loaded, in plain torch on their own device."""

from dataclasses import replace

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import (
    E2M1_VALUES,
    MXFP8,
    NAN_SCALE,
    NVFP4,
    SCALE_DTYPES,
    QuantizedMatrix,
    WeightFormat,
)
from farspan.kernels.specs import FP8, FP8_MAX

ON_LOAD = {
    "mxfp8": MXFP8,
    "fp8": WeightFormat("e4m3", has_row_scales=True),
    "nvfp4": replace(NVFP4, rounds_activations=True),
    "int8": WeightFormat("int8", 32, "float16", rounds_activations=True),
    "int4": WeightFormat("int4", 32, "e4m3", has_row_scales=True, rounds_activations=True),
}
"""The format for each value of --quantization. `quantize` also takes each with a smaller group."""

CANDIDATES = {
    "int8": tuple(-1 / (128.4 - 0.4 * step) for step in range(16)),
    "int4": tuple(-1 / (9.1 - 0.14 * step) for step in range(16)),
    "e2m1": tuple(1 / 6.9 * 1.045**step for step in range(16)),
    "e4m3": tuple(1 / FP8_MAX * 2 ** (step / 16) for step in range(16)),
}
"""The scales that are tried for each kind of code, as multiples of a group's value of the largest magnitude.

Integers reach one further below zero than above it, so that value goes to their negative end. Floats take its size.
"""

ROW_REACH = 1536.0
"""A row's largest weight over the row's scale, where groups have E4M3 scales. It leaves room for every candidate."""

SMALLEST_ROW_SCALE = 2.0**-126

_VALUES_AT_ONCE = 1 << 22  # bounds the temporaries
_SCALE_RANGES = {"e4m3": (2.0**-9, FP8_MAX), "float16": (2.0**-24, 65504.0)}


def quantize(weight: Tensor, form: WeightFormat) -> QuantizedMatrix:
    """A row's result depends on that row alone. NaN or infinity makes its group NaN, or its row if that has a scale."""
    matrix = QuantizedMatrix.empty(form, weight.shape, weight.device)
    at_once = max(1, _VALUES_AT_ONCE // max(1, weight.shape[1]))
    for first in range(0, len(weight), at_once):
        rows = slice(first, first + at_once)
        values = weight[rows].to(torch.float32, copy=True)
        matrix[rows].copy_(_mxfp8(values) if form == MXFP8 else _least_error(values, form))
    return matrix


def to_fp8(values: Tensor) -> Tensor:
    """What an fp8 cache holds for `values`: the nearest codes, ties to even, saturating at 448. NaN stays NaN."""
    return values.float().clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _mxfp8(values: Tensor) -> QuantizedMatrix:
    """The nearest codes, ties to even, under the smallest scales that clip nothing."""
    values = values.unflatten(1, (-1, MXFP8.group))
    largest = values.abs().amax(dim=2).view(torch.int32) & 0x7FFFFFFF
    # 448 is 1.75 * 2 ** 8, so the exponent goes up by one exactly when the mantissa is above 1.75.
    exponents = (((largest.clamp(max=0x7F800000) + 0x1FFFFF) >> 23) - 8).clamp_(min=0)
    values *= ((254 - exponents) << 23).view(torch.float32).unsqueeze(2)
    scales = exponents.masked_fill_(largest >= 0x7F800000, NAN_SCALE).to(torch.uint8)
    return QuantizedMatrix(MXFP8, values.flatten(1).to(FP8).view(torch.uint8), scales)


def _least_error(values: Tensor, form: WeightFormat) -> QuantizedMatrix:
    row_scales = None
    if form.group and form.has_row_scales:
        row_scales = (values.abs().amax(dim=1, keepdim=True) / ROW_REACH).clamp_(min=SMALLEST_ROW_SCALE)
        values /= row_scales
    groups = values.unflatten(1, (-1, form.group or values.shape[1]))
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    extreme = highest.where(highest > -lowest, lowest)
    extreme = (extreme if form.is_integer else extreme.abs()).where(extreme.isfinite(), torch.nan)
    candidates = _storable(extreme * values.new_tensor(CANDIDATES[form.code]), form)
    errors = []
    for scales in candidates.split(1, dim=2):
        scaled = groups / scales
        errors.append((scaled - _nearest(scaled, form)).norm(dim=2, keepdim=True) * scales.abs())
    scales = candidates.gather(2, torch.cat(errors, dim=2).argmin(dim=2, keepdim=True))
    codes, scales = _encoded(_nearest((groups / scales).nan_to_num_(), form).flatten(1), form), scales[..., 0]
    if not form.group:
        return QuantizedMatrix(form, codes, row_scales=scales)
    stored = to_fp8(scales).view(torch.uint8) if form.scale == "e4m3" else scales.to(SCALE_DTYPES[form.scale])
    return QuantizedMatrix(form, codes, stored, row_scales=row_scales)


def _storable(scales: Tensor, form: WeightFormat) -> Tensor:
    """The nearest scales that the format holds, other than zero."""
    if not form.group:
        return scales.clamp(min=SMALLEST_ROW_SCALE)
    sizes = scales.abs().clamp_(*_SCALE_RANGES[form.scale])
    return sizes.to(FP8 if form.scale == "e4m3" else SCALE_DTYPES[form.scale]).float().copysign_(scales)


def _nearest(values: Tensor, form: WeightFormat) -> Tensor:
    """The values of the nearest codes."""
    if form.is_integer:
        return values.round().clamp_(-(1 << form.bits - 1), (1 << form.bits - 1) - 1)
    if form.code == "e4m3":
        return to_fp8(values).float()
    steps = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return ((values / steps).round() * steps).clamp_(-E2M1_VALUES[-1], E2M1_VALUES[-1])


def _encoded(values: Tensor, form: WeightFormat) -> Tensor:
    if form.code == "e4m3":
        return values.to(FP8).view(torch.uint8)
    if form.is_integer:
        codes = (values + (1 << form.bits - 1)).to(torch.uint8)
    else:
        codes = (torch.bucketize(values.abs(), values.new_tensor(E2M1_VALUES)) + 8 * (values < 0)).to(torch.uint8)
    return codes if form.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
