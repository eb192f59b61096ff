"""Packed weights on the CPU."""

from dataclasses import dataclass

from torch import Tensor

from farspan.kernels.cpu.gemm.description import Gemm
from farspan.kernels.interface import PackedExperts, PackedLinear


@dataclass(slots=True)
class Panels:
    """A matrix, or a stack of them, in the layout of a GEMM."""

    gemm: Gemm  # packing may change it for one with the same layout
    data: Tensor  # [*stack, panels, steps, width, values in a word], or for a `QuantizedGemm` [*stack, panels, bytes]
    scales: Tensor | None  # MXFP8's [*stack, panels, blocks, width], or the columns' [*stack, panels, width]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)


@dataclass(frozen=True, slots=True)
class PanelLinear(PackedLinear):
    panels: Panels

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes


@dataclass(frozen=True, slots=True)
class PanelExperts(PackedExperts):
    gate_up: Panels  # which alternate between gate and up
    down: Panels

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes
