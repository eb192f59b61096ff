"""Chooses an instruction set's GEMM for each format of weights and of KV pages."""

from dataclasses import dataclass, replace

import torch

from farspan.kernels.cpu.gemm.description import Gemm
from farspan.kernels.cpu.gemm.quantized.select import coding_of, quantized_gemm
from farspan.kernels.cpu.gemm.tiles.amx import amx_gemm
from farspan.kernels.cpu.gemm.tiles.fma import fma_gemm
from farspan.kernels.cpu.gemm.tiles.int16 import int16_gemm
from farspan.kernels.cpu.gemm.tiles.mxfp8 import Decoding, mxfp8_gemm
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.formats.matrix import MXFP8, WeightFormat


def for_dtype(isa: InstructionSet, dtype: torch.dtype) -> InstructionSet:
    """The instruction set as a model of `dtype` uses it. A float32 model multiplies everything in float32."""
    return replace(isa, bf16_product="fma") if dtype is torch.float32 else isa


def exact_gemm(isa: InstructionSet, dtype: torch.dtype, columns: int | None = None) -> Gemm:
    """The GEMM for panels that hold `dtype` unchanged: embedding tables, routers and KV pages.

    With `columns`, a multiple of 16, the panels divide that many evenly.
    """
    if isa.bf16_product == "amx" and dtype is not torch.float32:
        return amx_gemm(isa, dtype)
    width = isa.panel_width
    while columns is not None and columns % width:
        width //= 2
    return fma_gemm(isa, dtype, width)


def mxfp8_weight_gemm(isa: InstructionSet, decoding: Decoding) -> Gemm:
    """The GEMM for MXFP8 weights. `decoding` changes neither the layout nor the results."""
    return amx_gemm(isa, torch.float8_e4m3fn, scaled=True) if isa.bf16_product == "amx" else mxfp8_gemm(isa, decoding)


@dataclass(frozen=True, slots=True)
class WeightLayouts:
    """How an instruction set packs a model of `dtype`. It compiles nothing, so it may describe another processor."""

    isa: InstructionSet  # from `for_dtype`
    dtype: torch.dtype
    decoding: Decoding = "widened"

    def gemm(self, form: WeightFormat | None = None, dtype: torch.dtype | None = None) -> Gemm:
        """The GEMM for `Ops.pack_linear`: the one that keeps `dtype` exactly, or without a `dtype` the fastest."""
        if form == MXFP8:
            return mxfp8_weight_gemm(self.isa, self.decoding)
        if form:  # a tied head's inputs have large outliers, and prefill gives it few rows
            form = replace(form, rounds_activations=False) if dtype else form
            return quantized_gemm(self.isa, coding_of(self.isa, form))
        if dtype is None and self.isa.bf16_product == "int16":
            return int16_gemm(self.isa)
        return exact_gemm(self.isa, dtype or self.dtype)

    def matrix_bytes(
        self, outputs: int, inputs: int, form: WeightFormat | None = None, dtype: torch.dtype | None = None
    ) -> int:
        return self.gemm(form, dtype).matrix_bytes(outputs, inputs)
