"""Routines that stage rows as float32 or BF16, and that widen 8-bit panels to BF16."""

import functools
import math

from llvmlite import ir

from farspan.kernels.cpu.gemm import fp8
from farspan.kernels.cpu.gemm.description import CACHE_LINE, STAGE_PANELS_PARAMETERS, STAGE_ROW_PARAMETERS
from farspan.kernels.cpu.runtime.emitter import F32, I8, Emitter, Value
from farspan.kernels.formats.mxfp8 import BLOCK

_AHEAD = 1024  # bytes


def stage_row(e: Emitter, bfloat16: bool = False, factor: float = 1.0) -> None:
    """Stage values times their scale and `factor`."""
    target, source, depth, scale = e.parameters(*STAGE_ROW_PARAMETERS)
    scales = e.spread((scale * factor).converted(F32))
    for index, values in e.vectors(source, depth):
        if bfloat16:
            scaled = values * scales
            e.store_bfloat16(target + index * 2, scaled.like(math.nan).unless(scaled.compare("==", scaled), scaled))
        else:
            e.store(target + index * 4, values * scales)


def widen_panels(e: Emitter, scaled: bool) -> None:
    """Turn panels of E4M3 codes, one vector wide, into BF16 panels. If `scaled`, they are MXFP8.

    That is exact, but for weights outside the range of normal BF16 values. The panels are read side by side, which
    keeps several streams from memory going.
    """
    target, target_stride, source, source_stride, panels, depth, scales, _ = e.parameters(*STAGE_PANELS_PARAMETERS)
    lanes, steps = e.isa.lanes, depth >> 1
    step_bytes, block_steps = 2 * lanes, BLOCK // 2
    for block in e.loop((steps + (block_steps - 1)) / block_steps):
        ahead = block * (block_steps * step_bytes) + _AHEAD
        # Past its end, a panel's cursor goes on into the panel that will take its place in the next call.
        ahead = ahead.unless(ahead.compare(">=", source_stride), ahead + source_stride * (panels - 1))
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
