"""`formats.quantize.quantize` on the CPU, for the formats whose scales are chosen by least error.

Each lane of a vector tries one scale on all of a group's weights.
"""

import functools
import math
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from farspan.kernels.cpu.runtime.emitter import (
    F32,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    ROUNDER,
    Emitter,
    Value,
    Variable,
    routine_address,
)
from farspan.kernels.cpu.runtime.intrinsics import cdiv, invoke, native
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import optional_address
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.formats.matrix import SCALE_DTYPES, QuantizedMatrix, WeightFormat
from farspan.kernels.formats.quantize import CANDIDATES, ROW_REACH, SMALLEST_ROW_SCALE, quantize

_VALUES_PER_TASK = 1 << 15
_LANES = 16  # on every instruction set, since LLVM splits vectors
_FLOATS, _WORDS = ir.VectorType(F32, _LANES), ir.VectorType(I32, _LANES)
_CHAINS = 4  # independent sums of errors, to hide their latency
_INFINITY_BITS = 0x7F800000


class _SmallFloat(NamedTuple):
    bits: int
    mantissa_bits: int
    least_exponent: int  # of a normal number
    largest: float


_SMALL_FLOATS = {
    "e2m1": _SmallFloat(4, 1, 0, 6.0),
    "e4m3": _SmallFloat(8, 3, -6, 448.0),
    "float16": _SmallFloat(16, 10, -14, 65504.0),
}


class _Quantize(NamedTuple):
    routine: int
    source: int
    source_stride: int
    rows: int
    k: int
    codes: int
    code_stride: int
    scales: int  # or 0, like `row_scales`
    scale_stride: int
    row_scales: int


def quantize_by_least_error(
    pool: ThreadPool, isa: InstructionSet, weight: Tensor, form: WeightFormat
) -> QuantizedMatrix:
    if weight.shape[1] % _LANES or not weight.numel():
        return quantize(weight.cpu(), form)
    matrix = QuantizedMatrix.empty(form, weight.shape)
    source = weight.to("cpu", torch.bfloat16 if weight.dtype is torch.bfloat16 else torch.float32).contiguous()
    rows, k = source.shape
    arguments = _Quantize(
        routine=routine_address(isa, functools.partial(_quantize_row, form=form, value_bytes=source.itemsize)),
        source=source.data_ptr(),
        source_stride=k * source.itemsize,
        rows=rows,
        k=k,
        codes=matrix.codes.data_ptr(),
        code_stride=matrix.codes.shape[1],
        scales=optional_address(matrix.scales),
        scale_stride=form.num_groups(k) * SCALE_DTYPES[form.scale].itemsize,
        row_scales=optional_address(matrix.row_scales),
    )
    _quantize(pool, arguments)
    return matrix


@Kernel
def _quantize(context: int, a: _Quantize) -> int:
    scratch, per_task = reserve(context, thread_count(context) * 4 * a.k), cdiv(_VALUES_PER_TASK, a.k)
    if not out_of_workspace(context):
        parallel(context, _quantize_rows, cdiv(a.rows, per_task), (a, per_task, scratch))
    return 0


@native
def _quantize_rows(task: int, thread: int, a: _Quantize, per_task: int, scratch: int) -> None:
    for row in range(task * per_task, min(a.rows, (task + 1) * per_task)):
        parts = a.codes + row * a.code_stride, a.scales + row * a.scale_stride, a.row_scales + 4 * row
        invoke(a.routine, (a.source + row * a.source_stride, a.k, scratch + thread * 4 * a.k) + parts)  # noqa: RUF005


def _quantize_row(e: Emitter, form: WeightFormat, value_bytes: int) -> None:
    source, k, values, codes, scales, row_scale = e.parameters(POINTER, I64, POINTER, POINTER, POINTER, POINTER)
    for index in (vector * _LANES for vector in e.loop(k / _LANES)):
        bits = e.load(source + index * value_bytes, ir.VectorType(ir.IntType(8 * value_bytes), _LANES))
        e.store(values + index * 4, bits if value_bytes == 4 else bits.widened(_WORDS) << 16)
    if not form.group:
        scale = _quantize_group(e, form, values, k, codes)
        e.store(row_scale, e.first_lane(scale))
        return
    if form.has_row_scales:
        extreme = _extreme(e, values, k)
        scale = (_size(extreme) / ROW_REACH).at_least(SMALLEST_ROW_SCALE)
        e.store(row_scale, e.first_lane(scale.masked_fill(_is_not_finite(extreme), math.nan)))
        factor = scale.like(1.0) / scale
        for place in (values + vector * (4 * _LANES) for vector in e.loop(k / _LANES)):
            e.store(place, e.load(place, _FLOATS) * factor)
    kind = _SMALL_FLOATS[form.scale]
    for group in e.loop(k / form.group):
        first = group * form.group
        scale = _quantize_group(e, form, values + first * 4, k.like(form.group), codes + first * form.bits / 8)
        stored = _encoded(scale, kind).masked_fill(_is_not_finite(scale), (1 << kind.bits - 1) - 1)
        e.store(scales + group * (kind.bits // 8), e.first_lane(stored).converted(ir.IntType(kind.bits)))


def _quantize_group(e: Emitter, form: WeightFormat, values: Value, count: Value, codes: Value) -> Value:
    """Write the codes, and return the scale in every lane."""
    extreme = _extreme(e, values, count)
    scales = (extreme if form.is_integer else _size(extreme)) * Value(e.builder, _FLOATS(list(CANDIDATES[form.code])))
    if form.group:
        kind = _SMALL_FLOATS[form.scale]
        sizes = _nearest_size(_size(scales), kind).at_least(2.0 ** (kind.least_exponent - kind.mantissa_bits))
        scales = sizes.masked_fill(scales.compare("<", 0), sizes * -1.0)
    else:
        scales = scales.at_least(SMALLEST_ROW_SCALE)
    factors = scales.like(1.0) / scales

    chains = [Variable(e.constant(0.0, _FLOATS)) for _ in range(_CHAINS)]
    for turn in e.loop(count / _LANES):
        for index in range(_LANES):
            value = e.broadcast(e.load(values + (turn * _LANES + index) * 4, F32), _LANES)
            if form.is_integer:
                scaled = value * factors
                error = scaled - ((_clamped(scaled, form) + ROUNDER) - ROUNDER)
            else:
                scaled = _size(value) * factors
                error = scaled - _nearest_size(scaled, _SMALL_FLOATS[form.code])
            chain = chains[index % _CHAINS]
            chain.value = e.fma(error, error, chain.value)
    relative = scales * e.broadcast(e.first_lane(factors), _LANES)  # so that no square overflows
    errors = functools.reduce(Value.__add__, (chain.value for chain in chains)) * relative * relative
    ranks = errors.bits_as(_WORDS) & -_LANES | Value(e.builder, _WORDS(list(range(_LANES))))
    best = e.first_lane(e.across_lanes(ranks, Value.at_most)) & _LANES - 1
    scale, factor = (e.broadcast(e.lane(vector, best), _LANES) for vector in (scales, factors))

    for turn in e.loop(count / _LANES):
        scaled = e.load(values + turn * (4 * _LANES), _FLOATS) * factor
        if form.is_integer:
            levels = (_clamped(scaled, form) + (ROUNDER + (1 << form.bits - 1))).bits_as(_WORDS)
        else:
            levels = _encoded(scaled, _SMALL_FLOATS[form.code])
        octets = (levels & (1 << form.bits) - 1).converted(ir.VectorType(I8, _LANES))
        if form.bits == 4:
            pairs = octets.bits_as(ir.VectorType(I16, _LANES // 2))
            octets = (pairs | pairs >> 4).converted(ir.VectorType(I8, _LANES // 2))
        e.store(codes + turn * (_LANES * form.bits // 8), octets)
    return scale.masked_fill(_is_not_finite(extreme), math.nan)


def _extreme(e: Emitter, values: Value, count: Value) -> Value:
    """The value of the largest magnitude, in every lane. NaN counts as the largest, and ties go to the negative."""

    def larger(first: Value, second: Value) -> Value:
        return e.call(f"llvm.umax.v{_LANES}i32", _WORDS, first, second)

    keys = Variable(e.constant(0, _WORDS))
    for turn in e.loop(count / _LANES):
        bits = e.load(values + turn * (4 * _LANES), _WORDS)
        keys.value = larger(keys.value, bits << 1 | bits >> 31)
    key = e.across_lanes(keys.value, larger)
    return (key >> 1 | key << 31).bits_as(_FLOATS)


def _size(values: Value) -> Value:
    return (values.bits_as(_WORDS) & 0x7FFFFFFF).bits_as(_FLOATS)


def _is_not_finite(values: Value) -> Value:
    return _size(values).bits_as(_WORDS).compare(">=", _INFINITY_BITS)


def _clamped(values: Value, form: WeightFormat) -> Value:
    return values.at_least(-(2.0 ** (form.bits - 1))).at_most(2.0 ** (form.bits - 1) - 1)


def _rounder(sizes: Value, kind: _SmallFloat) -> Value:
    """The power of two whose last bit is worth as much as that of these numbers in `kind`."""
    binade = (sizes.bits_as(_WORDS) & _INFINITY_BITS).at_least(kind.least_exponent + 127 << 23)
    return (binade + (23 - kind.mantissa_bits << 23)).bits_as(_FLOATS)


def _nearest_size(sizes: Value, kind: _SmallFloat) -> Value:
    sizes = sizes.at_most(kind.largest)
    rounder = _rounder(sizes, kind)
    return (sizes + rounder) - rounder


def _encoded(values: Value, kind: _SmallFloat) -> Value:
    """The bits of the nearest numbers of `kind`."""
    sizes = _size(values).at_most(kind.largest)
    rounder = _rounder(sizes, kind)
    units = (sizes + rounder).bits_as(_WORDS) - rounder.bits_as(_WORDS)
    binades = (rounder.bits_as(_WORDS) >> 23) - (kind.least_exponent + 150 - kind.mantissa_bits)
    return units + (binades << kind.mantissa_bits) | values.bits_as(_WORDS) >> 31 << kind.bits - 1
