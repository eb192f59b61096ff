"""Triton's interpreter, with a matrix product that sums as a GPU's does."""

import dataclasses
import os

import numpy as np

INSTRUCTION_DEPTH = 16


def enable():
    """Call before any kernel is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    def dot(self, a, b, total, *precision):
        """BLAS's order of summing follows the tile's shape, which would hide what the invariance tests look for."""
        left, right, data = a.data.astype(np.float64), b.data.astype(np.float64), total.data
        for first in range(0, left.shape[-1], INSTRUCTION_DEPTH):
            step = slice(first, first + INSTRUCTION_DEPTH)
            data = (data + left[..., step] @ right[..., step, :]).astype(total.data.dtype)
        return interpreter.TensorHandle(data, total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot
    # Outside debug mode the overflow checks are computed and then ignored, which takes a sixth of the time.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
