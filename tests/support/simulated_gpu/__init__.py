"""A simulated GPU, on which `make gpu-check` is rehearsed. Code takes the branches that it takes on a card.

Tensors live on the host and only say that they are on `cuda`, kernels run in Triton's interpreter, and gloo stands in
for NCCL. It finds tensors on the wrong device, waits for the device where none is allowed, and graphs that replay stale
values. It cannot find races, or anything about a real card's rounding, limits or speed.
"""

from tests.support import interpreter
from tests.support.simulated_gpu import runtime, tensors


def enable(interprets):
    """Call before any kernel is imported. Unless it `interprets`, the GPU's back end is the CPU's kernels."""
    interpreter.enable()
    tensors.install()
    runtime.install()
    if not interprets:
        from tests.support.simulated_gpu import cpu_kernels

        cpu_kernels.install()
