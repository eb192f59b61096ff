"""Runs the checks of a model's shapes, and remembers which have passed on this kind of hardware."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from farspan.kernels import disk_cache, shapes
from farspan.kernels.interface import Ops
from farspan.kernels.self_check import attention, delta_rule, elementwise, layers
from farspan.kernels.self_check.comparison import Bench, Finding

_CHECKS: dict[type, Callable[[Bench, Any], Iterator[Finding]]] = {
    shapes.LinearShape: layers.check_linear,
    shapes.ExpertsShape: layers.check_experts,
    shapes.RouterShape: layers.check_router,
    shapes.NormShape: layers.check_norm,
    shapes.ColumnNormShape: elementwise.check_column_norm,
    shapes.ElementwiseShape: elementwise.check_elementwise,
    shapes.AllReduceShape: layers.check_all_reduce,
    shapes.AttentionShape: attention.check_attention,
    shapes.DeltaRuleShape: delta_rule.check_delta_rule,
    shapes.SamplerShape: layers.check_sampler,
    shapes.AffineShape: layers.check_affine,
    shapes.LayerNormShape: layers.check_layer_norm,
    shapes.VisionAttentionShape: attention.check_vision_attention,
}


class SelfCheck:
    """The checks of one back end. Running one also compiles its kernels."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def has_passed(self, shape: shapes.Shape) -> bool:
        return disk_cache.read_cached(self._marker_path(shape)) is not None

    def run(self, shape: shapes.Shape) -> list[Finding]:
        """Check every op of `shape`, and store the result in place of any earlier one."""
        findings = []
        for finding in _CHECKS[type(shape)](Bench(self._ops), shape):
            findings.append(finding)
            if finding.exception:
                break  # the next ops may depend on this one
        if any(finding.fault for finding in findings):
            with contextlib.suppress(OSError):
                self._marker_path(shape).unlink()
        else:
            disk_cache.write_cached(self._marker_path(shape), b"")
        return findings

    def _marker_path(self, shape: shapes.Shape) -> Path:
        ops = self._ops
        return disk_cache.cache_path("passed", ops.build_id, ops.dtype, ops.cache_dtype, shape)
