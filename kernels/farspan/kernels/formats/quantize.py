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
    scale_values,
)
from farspan.kernels.specs import FP8, FP8_MAX

ON_LOAD = {
    "mxfp8": MXFP8,
    "fp8": WeightFormat("e4m3", has_row_scales=True),
    "nvfp4": replace(NVFP4, rounds_activations=True),
    "int8": WeightFormat("int8", 32, "float16", rounds_activations=True),
    "int4": WeightFormat("int4", 32, "float16", rounds_activations=True),
}
"""The format for each value of --quantization. `quantize` also takes each with a smaller group."""

_VALUES_AT_ONCE = 1 << 22  # bounds the temporaries
_LARGEST = {"e4m3": FP8_MAX, "e2m1": E2M1_VALUES[-1], "int8": 127.0, "int4": 8.0}
_STRETCHES = (1.0, 0.9, 0.95, 1.05, 1.1)  # the scales that are tried, relative to the one that clips nothing


def quantize(weight: Tensor, form: WeightFormat) -> QuantizedMatrix:
    """A row's result depends on that row alone. A group that holds NaN or infinity becomes NaN."""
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
    if form.has_row_scales:
        reach = _LARGEST[form.code] * (FP8_MAX if form.group else 1)
        row_scales = (values.abs().amax(dim=1, keepdim=True) / reach).clamp_(min=2.0**-126)
        values /= row_scales
    if not form.group:
        return QuantizedMatrix(form, to_fp8(values).view(torch.uint8), row_scales=row_scales)
    groups = values.unflatten(1, (-1, form.group))
    extreme = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True))[..., 0]
    plain = (-extreme if form.code == "int4" else extreme.abs()) / _LARGEST[form.code]  # int4 reaches -8, but only 7
    candidates = torch.stack([_stored(plain * stretch, form) for stretch in _STRETCHES])
    factors = scale_values(form.scale, candidates).unsqueeze(3)
    errors = torch.stack([(_nearest(groups / it, form) * it - groups).square().sum(dim=2) for it in factors])
    scales = candidates.gather(0, errors.argmin(dim=0, keepdim=True))[0]
    codes = _encoded(_nearest(groups / scale_values(form.scale, scales).unsqueeze(2), form).flatten(1), form)
    return QuantizedMatrix(form, codes, scales, row_scales=row_scales)


def _stored(scales: Tensor, form: WeightFormat) -> Tensor:
    return to_fp8(scales).view(torch.uint8) if form.scale == "e4m3" else scales.to(SCALE_DTYPES[form.scale])


def _nearest(values: Tensor, form: WeightFormat) -> Tensor:
    """The values of the nearest codes."""
    values = values.nan_to_num()
    if form.is_integer:
        return values.round().clamp_(-_LARGEST[form.code], (1 << form.bits - 1) - 1)
    steps = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return ((values / steps).round() * steps).clamp_(-_LARGEST["e2m1"], _LARGEST["e2m1"])


def _encoded(values: Tensor, form: WeightFormat) -> Tensor:
    if form.is_integer:
        codes = (values + (1 << form.bits - 1)).to(torch.uint8)
    else:
        codes = (torch.bucketize(values.abs(), values.new_tensor(E2M1_VALUES)) + 8 * (values < 0)).to(torch.uint8)
    return codes if form.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
