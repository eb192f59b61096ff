"""The ops of vision towers: biased products, LayerNorm and bidirectional attention."""

from farspan.kernels.backends.reference import ReferenceOps
from farspan.kernels.interface import Ops
from farspan.kernels.vision.interface import VisionOps
from farspan.kernels.vision.reference import ReferenceVision


def vision_ops(ops: Ops) -> VisionOps:
    """The ones that go with the back end `ops`. Only its own compiler is imported."""
    if isinstance(ops, ReferenceOps):
        return ReferenceVision()
    if chip := getattr(ops, "chip", None):
        from farspan.kernels.vision.triton import TritonVision

        return TritonVision(chip, ops.activation_dtype)
    from farspan.kernels.backends.cpu import CpuOps
    from farspan.kernels.vision.cpu import CpuVision

    assert isinstance(ops, CpuOps)
    return CpuVision(ops)
