"""Routines that pack rows as float32 or BF16, and that widen 8-bit panels to BF16."""

import functools
import math

from llvmlite import ir

from farspan.kernels.cpu.gemm import fp8
from farspan.kernels.cpu.gemm.description import CACHE_LINE, PACK_A_PARAMETERS, PACK_B_PARAMETERS
from farspan.kernels.cpu.gemm.fp8 import BLOCK
from farspan.kernels.cpu.runtime.emitter import F32, I8, Emitter, Value

_AHEAD = 1024  # bytes


def pack_a_row(e: Emitter, bfloat16: bool = False, factor: float = 1.0) -> None:
    """Pack a row's values times `scale` and `factor`."""
    target, source, k, scale = e.parameters(*PACK_A_PARAMETERS)
    scales = e.broadcast((scale * factor).converted(F32))
    for index, values in e.vectors(source, k):
        if bfloat16:
            scaled = values * scales
            e.store_bfloat16(
                target + index * 2, scaled.like(math.nan).masked_fill(scaled.compare("==", scaled), scaled)
            )
        else:
            e.store(target + index * 4, values * scales)


def widen_panels(e: Emitter, scaled: bool) -> None:
    """Turn panels of E4M3 codes, one vector wide, into BF16 panels. If `scaled`, they are MXFP8.

    That is exact, except for weights outside the range of normal BF16 values. The panels are read side by side, which
    keeps several streams from memory going.
    """
    target, target_stride, source, source_stride, panels, k, scales, _ = e.parameters(*PACK_B_PARAMETERS)
    lanes, steps = e.isa.lanes, k >> 1
    step_bytes, block_steps = 2 * lanes, BLOCK // 2
    for block in e.loop((steps + (block_steps - 1)) / block_steps):
        ahead = block * (block_steps * step_bytes) + _AHEAD
        # Past its end, prefetching continues in the panel that the next call reads in this one's place.
        ahead = ahead.masked_fill(ahead.compare(">=", source_stride), ahead + source_stride * (panels - 1))
        for panel in e.loop(panels):
            offset, factors = panel * source_stride, [e.constant(2.0**fp8.WIDENED_SHIFT)]
            for line in range(0, block_steps * step_bytes, CACHE_LINE):
                e.prefetch(source + offset + ahead + line)
            if scaled:
                e.prefetch(scales + (offset + ahead) / BLOCK)
                factors = fp8.scale_factors(
                    e, e.load(scales + offset / BLOCK + block * lanes, ir.VectorType(I8, lanes)).widened(e.words)
                )
            for turn in e.loop((steps - block * block_steps).at_most(block_steps)):
                step = block * block_steps + turn
                halves = []
                for second in (False, True):
                    (values,) = fp8.widen(e, source + offset + step * step_bytes, lanes, second)
                    halves.append(functools.reduce(Value.__mul__, factors, values).bits_as(e.words))
                e.store(target + panel * target_stride + step * (4 * lanes), (halves[0] >> 16) | (halves[1] & -0x10000))
