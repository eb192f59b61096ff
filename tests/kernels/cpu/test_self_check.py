"""The self-check's cases for the options of each shape. Whole models are checked with the worker's start-up."""

import pytest
import torch

from farspan.kernels import shapes
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.formats.matrix import MXFP8
from farspan.kernels.formats.quantize import ON_LOAD
from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.kernels.self_check import SelfCheck
from farspan.kernels.specs import FP8, GELU_TANH, AttentionSpec, IndexerSpec, Routing

WINDOWED = shapes.AttentionShape(
    AttentionSpec(2, 1, 32, 16, 1.0, window=100, values_from_keys=True), True, value_norm=True, sinks=True
)
DIVIDED = shapes.AttentionShape(AttentionSpec(2, 1, 32, 16, 1.0), False, sinks=True, stride=3)
SPARSE = AttentionSpec(2, 1, 32, 16, 1.0, IndexerSpec(16, 3, num_heads=2))
SHAPES = [
    shapes.LinearShape(70, 64, has_bias=True),
    shapes.LinearShape(70, 64, MXFP8, has_bias=True),
    shapes.ExpertsShape(4, 64, 96, GELU_TANH, slots=2, has_biases=True),
    shapes.ExpertsShape(4, 64, 96, GELU_TANH, ON_LOAD["nvfp4"], MXFP8, slots=2, has_biases=True),
    shapes.RouterShape(12, 64, Routing(3, "sigmoid", num_groups=3, top_groups=2), True, True, True),
    shapes.NormShape(70),
    shapes.ColumnNormShape((64, 32), 128),
    *(shapes.ElementwiseShape(op, 70) for op in ("add", "sigmoid_gate", "soft_cap")),
    WINDOWED,
    DIVIDED,
    *(shapes.AttentionShape(SPARSE, True, stride=stride, index_stride=4) for stride in (1, 2)),
    shapes.DeltaRuleShape(DeltaRuleSpec(1, 2, 16, 32)),
]


def faults(ops, shape):
    return [finding.fault for finding in SelfCheck(ops).run(shape) if finding.fault]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: type(shape).__name__)
def test_every_option_passes(shape):
    assert not faults(CpuOps(torch.bfloat16), shape)


def test_normed_values_pass_the_float32_tolerance_in_an_fp8_cache():
    assert not faults(CpuOps(torch.float32, cache_dtype=FP8), WINDOWED)


def test_a_kernel_that_ignores_the_sinks_fails():
    class Faulty(CpuOps):
        def attention(self, queries, spec, batch, cache, sinks=None):
            return super().attention(queries, spec, batch, cache)

    (fault,) = faults(Faulty(torch.bfloat16), WINDOWED)
    assert "error against the reference" in fault


def test_a_kernel_that_gives_its_sums_in_base_2_fails():
    class Faulty(CpuOps):
        def partial_attention(self, *arguments):
            partials = super().partial_attention(*arguments)
            partials[..., -1] *= 1.4427
            return partials

    (fault,) = faults(Faulty(torch.bfloat16), DIVIDED)
    assert "error against the reference" in fault
