"""Runs the checks of a model's shapes, and remembers which have passed on this kind of processor."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from farspan.kernels import shapes
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.cpu.runtime import compiler
from farspan.kernels.self_check import attention, layers
from farspan.kernels.self_check.comparison import Bench, Finding

_CHECKS: dict[type, Callable[[Bench, Any], Iterator[Finding]]] = {
    shapes.LinearShape: layers.check_linear,
    shapes.ExpertsShape: layers.check_experts,
    shapes.RouterShape: layers.check_router,
    shapes.NormShape: layers.check_norm,
    shapes.AttentionShape: attention.check_attention,
    shapes.SamplerShape: layers.check_sampler,
    shapes.AffineShape: layers.check_affine,
    shapes.LayerNormShape: layers.check_layer_norm,
    shapes.VisionAttentionShape: attention.check_vision_attention,
}


class SelfCheck:
    """The checks of one back end. Running one also compiles its kernels."""

    def __init__(self, ops: CpuOps) -> None:
        self._ops = ops

    def has_passed(self, shape: shapes.Shape) -> bool:
        return compiler.read_cached(self._marker_path(shape)) is not None

    def run(self, shape: shapes.Shape) -> list[Finding]:
        """Check every op of `shape`, and store the result in place of any earlier one."""
        findings = list(_CHECKS[type(shape)](Bench(self._ops), shape))
        if any(finding.fault for finding in findings):
            with contextlib.suppress(OSError):
                self._marker_path(shape).unlink()
        else:
            compiler.write_cached(self._marker_path(shape), b"")
        return findings

    def _marker_path(self, shape: shapes.Shape) -> Path:
        ops = self._ops
        return compiler.cache_path("passed", __name__, repr((ops.isa, ops.dtype, ops.cache_dtype, shape)))
