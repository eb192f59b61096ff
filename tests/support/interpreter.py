"""Triton's interpreter, with matrix products that sum, and fp8 conversions that round, as a GPU's do."""

import dataclasses
import os

import numpy as np
import torch

INSTRUCTION_DEPTH = 16


def enable():
    """Call before any kernel is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    def dot(self, a, b, total, *precision):
        """BLAS's order of summing follows the tile's shape, which would hide what the invariance tests look for."""
        left, right, data = a.data.astype(np.float64), b.data.astype(np.float64), total.data
        for first in range(0, left.shape[-1], INSTRUCTION_DEPTH):
            step = slice(first, first + INSTRUCTION_DEPTH)
            data = (data + left[..., step] @ right[..., step, :]).astype(total.data.dtype)
        return interpreter.TensorHandle(data, total.dtype.scalar)

    def decoded(codes):
        return torch.tensor(codes.data).view(torch.float8_e4m3fn).double().numpy()

    def dot_scaled(self, a, a_scales, a_format, b, b_scales, b_format, fast_math, a_packed, b_packed, total):
        left, right, data = decoded(a), decoded(b), total.data
        rows, columns = (np.where(s.data == 255, np.nan, 2.0 ** (s.data - 127.0)) for s in (a_scales, b_scales))
        for block in range(rows.shape[1]):
            step = slice(32 * block, 32 * block + 32)
            data = (data + left[:, step] @ right[step] * np.outer(rows[:, block], columns[:, block])).astype(np.float32)
        return interpreter.TensorHandle(data, tl.float32)

    def convert(self, source, kind, rounding):
        """The interpreter's own loses NaN and misrounds. Past the largest code this gives NaN: a kernel must clamp."""
        if source.dtype.scalar == tl.float8e4nv:
            data = decoded(source).astype(np.float16 if kind.scalar == tl.float16 else np.float32)
        elif kind.scalar == tl.float8e4nv:
            values = torch.tensor(source.data).float()
            data = values.where(values.abs() <= 448, torch.nan).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        else:
            return own_convert(self, source, kind, rounding)
        return interpreter.TensorHandle(data, kind.scalar)

    own_convert = interpreter.InterpreterBuilder.create_fp_to_fp
    interpreter.InterpreterBuilder.create_fp_to_fp = convert
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpreterBuilder.create_dot_scaled = dot_scaled
    # Outside debug mode the overflow checks are computed and then ignored, which takes a sixth of the time.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
