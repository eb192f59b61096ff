"""Embedding lookup, which reads rows back out of packed panels so that a tied model stores them once."""

import functools
from typing import NamedTuple

import torch
from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.gemm.fp8 import BLOCK
from farspan.kernels.cpu.gemm.quantized.packing import read_column
from farspan.kernels.cpu.gemm.quantized.select import QuantizedGemm
from farspan.kernels.cpu.gemm.weights import PanelLinear
from farspan.kernels.cpu.runtime.emitter import routine_address
from farspan.kernels.cpu.runtime.intrinsics import (
    cdiv,
    float32s,
    from_bfloat16,
    int64s,
    invoke,
    native,
    uint8s,
    uint16s,
)
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.thread_pool import parallel
from farspan.kernels.formats.matrix import MXFP8, QuantizedMatrix

_TOKENS_PER_TASK = 8


class _Embed(NamedTuple):
    token_ids: int
    tokens: int
    panels: int
    panel_stride: int
    width: int
    value_bytes: int
    scales: int  # of MXFP8 codes
    decoded: int  # their float32 values, by scale and code
    read_column: int  # the routine for other quantized formats, whose `scales` are the columns'
    vocabulary: int
    hidden: int
    scale: float
    out: int


@functools.cache
def _all_mxfp8_values() -> Tensor:
    byte = torch.arange(256, dtype=torch.uint8)
    return QuantizedMatrix(MXFP8, byte.expand(256, 256), byte[:, None].expand(256, 256 // BLOCK)).dequantize()


def embed(pool: ThreadPool, token_ids: Tensor, table: PanelLinear, scale: float) -> Tensor:
    gemm, read, decoded = table.panels.gemm, 0, 0
    if isinstance(gemm, QuantizedGemm):
        read = routine_address(gemm.isa, functools.partial(read_column, coding=gemm.coding))
    elif table.format:
        decoded = address(_all_mxfp8_values(), (256, 256))
    elif not gemm.dtype.is_floating_point:
        raise ValueError("an embedding table must be packed with an explicit dtype, which keeps its values exact")
    tokens, panels = len(token_ids), table.panels.data
    out = new_result(tokens, table.in_features)
    arguments = _Embed(
        token_ids=address(token_ids, (tokens,), torch.int64),
        tokens=tokens,
        panels=panels.data_ptr(),
        panel_stride=panels.stride(0) * panels.itemsize,
        width=gemm.width,
        value_bytes=panels.itemsize,
        scales=optional_address(table.panels.scales),
        decoded=decoded,
        read_column=read,
        vocabulary=table.out_features,
        hidden=table.in_features,
        scale=scale,
        out=out.data_ptr(),
    )
    if _embed(pool, arguments):
        raise IndexError(f"a token id is out of range for a vocabulary of {table.out_features}")
    return out


@Kernel
def _embed(context: int, a: _Embed) -> int:
    for token in range(a.tokens):
        if not 0 <= int64s(a.token_ids)[token] < a.vocabulary:
            return 1
    parallel(context, _embed_tokens, cdiv(a.tokens, _TOKENS_PER_TASK), (a,))
    return 0


@native
def _embed_tokens(task: int, _: int, a: _Embed) -> None:
    for token in range(task * _TOKENS_PER_TASK, min(a.tokens, (task + 1) * _TOKENS_PER_TASK)):
        token_id, out = int64s(a.token_ids)[token], float32s(a.out + token * a.hidden * 4)
        offset, column = token_id // a.width * a.panel_stride, token_id % a.width
        if a.read_column:
            scales = a.scales + (token_id - column) * 4
            invoke(a.read_column, (a.out + token * a.hidden * 4, a.panels + offset, column, a.hidden, scales))
        for i in range(a.hidden):
            paired = ((i >> 1) * a.width + column) * 2 + (i & 1)
            if a.read_column:
                value = out[i]
            elif a.value_bytes == 4:
                value = float32s(a.panels + offset)[i * a.width + column]
            elif a.value_bytes == 2:
                value = from_bfloat16(uint16s(a.panels + offset)[paired])
            else:
                scale = uint8s(a.scales + offset // BLOCK)[i // BLOCK * a.width + column]
                value = float32s(a.decoded)[256 * scale + uint8s(a.panels + offset)[paired]]
            out[i] = value * float32(a.scale)
