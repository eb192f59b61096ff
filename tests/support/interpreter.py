"""Triton's interpreter, with matrix products that sum, and BF16 and fp8 conversions that round, as a GPU's do."""

import dataclasses
import os
from types import SimpleNamespace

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
        left, right, data = widened(a).astype(np.float64), widened(b).astype(np.float64), total.data
        for first in range(0, left.shape[-1], INSTRUCTION_DEPTH):
            step = slice(first, first + INSTRUCTION_DEPTH)
            data = (data + left[..., step] @ right[..., step, :]).astype(total.data.dtype)
        return interpreter.TensorHandle(data, total.dtype.scalar)

    def widened(values):
        """The interpreter keeps BF16 as 16-bit integers."""
        return (values.data.astype(np.uint32) << 16).view(np.float32) if values.dtype == tl.bfloat16 else values.data

    def narrowed(data, kind):
        if kind == tl.bfloat16:
            return interpreter.TensorHandle(torch.tensor(data).bfloat16().view(torch.uint16).numpy(), kind)
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(kind)), kind)

    def cast(self, source, kind):
        """The interpreter's own does not round to the nearest BF16."""
        return narrowed(widened(source), kind.scalar)

    def binary_op(self, left, right, op):
        if left.dtype != tl.bfloat16:
            return own_binary_op(self, left, right, op)
        result = op(widened(left), widened(right))
        return narrowed(result, tl.int1 if result.dtype == np.bool_ else tl.bfloat16)

    def decoded(codes):
        return torch.tensor(codes.data).view(torch.float8_e4m3fn).double().numpy()

    def unpacked(pairs):
        sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # E2M1
        codes = np.stack([pairs.data & 15, pairs.data >> 4], axis=-1).reshape(len(pairs.data), -1)
        return np.concatenate([sizes, -sizes])[codes]

    def dot_scaled(self, a, a_scales, a_format, b, b_scales, b_format, fast_math, a_packed, b_packed, total):
        left, right, data = decoded(a) if a.dtype == tl.float8e4nv else unpacked(a), decoded(b), total.data
        rows, columns = (np.where(s.data == 255, np.nan, 2.0 ** (s.data - 127.0)) for s in (a_scales, b_scales))
        for block in range(rows.shape[1]):
            step = slice(32 * block, 32 * block + 32)
            data = (data + left[:, step] @ right[step] * np.outer(rows[:, block], columns[:, block])).astype(np.float32)
        return interpreter.TensorHandle(data, tl.float32)

    def convert(self, source, kind, rounding):
        """The interpreter's own loses NaN and misrounds. Past the largest code this gives NaN: a kernel must clamp."""
        if source.dtype.scalar == tl.float8e4nv:
            return narrowed(decoded(source), kind.scalar)
        if kind.scalar != tl.float8e4nv:
            return own_convert(self, source, kind, rounding)
        values = torch.tensor(widened(source)).float()
        data = values.where(values.abs() <= 448, torch.nan).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return interpreter.TensorHandle(data, kind.scalar)

    own_convert = interpreter.InterpreterBuilder.create_fp_to_fp
    interpreter.InterpreterBuilder.create_fp_to_fp = convert
    own_binary_op, interpreter.InterpreterBuilder.binary_op = interpreter.InterpreterBuilder.binary_op, binary_op
    interpreter.InterpreterBuilder.cast_impl = cast
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpreterBuilder.create_dot_scaled = dot_scaled

    def patch_language(kernel):
        """Once for all. The interpreter does it again for each call of a helper, which takes half of the time."""
        modules = frozenset(id(it) for it in kernel.__globals__.values() if it is tl or it is tl.core)
        if modules not in patched:
            patched.add(modules)
            own_patch(kernel)
        return SimpleNamespace(restore=lambda: None)

    patched, own_patch, interpreter._patch_lang = set(), interpreter._patch_lang, patch_language
    # Outside debug mode the overflow checks are computed and then ignored, which takes a sixth of the time.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
