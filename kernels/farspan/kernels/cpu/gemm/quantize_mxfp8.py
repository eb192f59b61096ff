"""`formats.quantize.quantize` for MXFP8 in one pass on the CPU, with the same bits."""

import functools
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from farspan.kernels.cpu.gemm.fp8 import BLOCK
from farspan.kernels.cpu.runtime.emitter import I8, I16, I64, POINTER, Emitter, Value, routine_address
from farspan.kernels.cpu.runtime.intrinsics import cdiv, invoke, native
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.thread_pool import parallel
from farspan.kernels.formats.matrix import MXFP8, NAN_SCALE, QuantizedMatrix

_BLOCKS_PER_TASK = 2048
_INFINITY = 0x7F800000


class _Quantize(NamedTuple):
    routine: int
    source: int
    value_bytes: int
    blocks: int
    codes: int
    scales: int


def quantize_mxfp8(pool: ThreadPool, isa: InstructionSet, weight: Tensor) -> QuantizedMatrix:
    matrix = QuantizedMatrix.empty(MXFP8, weight.shape)
    codes, scales = matrix.codes, matrix.scales
    assert scales is not None
    source = weight.to("cpu", torch.bfloat16 if weight.dtype is torch.bfloat16 else torch.float32).contiguous()
    size = source.itemsize
    routine = routine_address(isa, functools.partial(_quantize_blocks, value_bytes=size))
    _quantize(pool, _Quantize(routine, source.data_ptr(), size, scales.numel(), codes.data_ptr(), scales.data_ptr()))
    return matrix


@Kernel
def _quantize(context: int, a: _Quantize) -> int:
    parallel(context, _quantize_task, cdiv(a.blocks, _BLOCKS_PER_TASK), (a,))
    return 0


@native
def _quantize_task(task: int, _: int, a: _Quantize) -> None:
    first = task * _BLOCKS_PER_TASK
    source, count = a.source + first * BLOCK * a.value_bytes, min(_BLOCKS_PER_TASK, a.blocks - first)
    invoke(a.routine, (source, count, a.codes + first * BLOCK, a.scales + first))


def _quantize_blocks(e: Emitter, value_bytes: int) -> None:
    source, blocks, codes, scales = e.parameters(POINTER, I64, POINTER, POINTER)

    def bits_at(index: Value) -> Value:
        if value_bytes == 4:
            return e.load(source + index * 4, e.words)
        halves = e.load(source + index * 2, ir.VectorType(I16, e.isa.lanes))
        return halves.widened(e.words) << 16

    def as_bytes(words: Value) -> Value:
        return words.converted(ir.VectorType(I8, e.isa.lanes))

    for block in e.loop(blocks):
        places = [block * BLOCK + offset for offset in range(0, BLOCK, e.isa.lanes)]
        vectors = [bits_at(place) for place in places]
        sizes = [vector & 0x7FFFFFFF for vector in vectors]
        largest = e.across_lanes(functools.reduce(Value.at_least, sizes), Value.at_least).at_most(_INFINITY)
        exponent = (((largest + 0x1FFFFF) >> 23) - 8).at_least(0)
        e.store(
            scales + block, e.first_lane(as_bytes(exponent.masked_fill(largest.compare("==", _INFINITY), NAN_SCALE)))
        )
        factor = ((exponent.like(254) - exponent) << 23).bits_as(e.floats)
        for place, vector, size in zip(places, vectors, sizes, strict=True):
            scaled = size.bits_as(e.floats) * factor
            bits = scaled.bits_as(e.words)
            normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
            subnormal = (scaled + 2.0**14).bits_as(e.words) & 0xF  # the sum is rounded to a multiple of 2 ** -9
            code = normal.masked_fill(scaled.compare("<", 2.0**-6), subnormal).at_most(0x7F)
            e.store(codes + place, as_bytes(code | ((vector >> 24) & 0x80)))
