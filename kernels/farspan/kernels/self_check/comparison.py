"""The random inputs of a check, and the comparison of its results with the reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import Weight, WeightFormat
from farspan.kernels.interface import Ops
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.self_check.random_weights import random_matrix

# The root-mean-square error that is allowed, as a fraction of the result's size. One element may have ten times it.
EXACT = 0.0
FLOAT32_SUMS = 1e-4
_ONE_PRODUCT, _ROUNDED_BETWEEN_PRODUCTS = 1e-3, 1e-2  # with BF16 weights
_ROUNDED_RESULT, _QUANTIZED_ACTIVATIONS = 4e-3, 8e-2

BATCH_ROWS = 50  # several tiles of every height, the last one partial
BATCH_PARTS = ((0, 1), (1, 3), (3, 6), (6, 10), (10, 15), (5, 21), (33, 50))
GPU_BATCHES = (100, 200, 500, 1000, 2000, 8192)  # a GPU chooses its tiles by the number of rows
_MAX_RESULT_VALUES = 1 << 27

Rows = TypeVar("Rows", slice, Tensor)


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of checking one op at one shape."""

    op: str
    sizes: str
    error: float  # against the reference, as a fraction of the result's size
    tolerance: float
    is_invariant: bool  # whether rows had the same bits alone as in the batch
    exception: str = ""  # if it did not compile or run

    @property
    def fault(self) -> str | None:
        if self.exception:
            return f"it raised {self.exception}"
        if not self.error <= self.tolerance:
            return f"its error against the reference is {self.error:.1e}, where {self.tolerance:.0e} is allowed"
        return None if self.is_invariant else "a row's bits depend on the batch"


class Bench:
    """A back end and its reference, with tolerances and a seeded source of inputs that both represent exactly."""

    def __init__(self, ops: Ops) -> None:
        self.ops, self.reference = ops, ReferenceOps(ops.device, ops.dtype, ops.cache_dtype)
        self.device, self.is_gpu = ops.device, ops.platform.has_own_memory
        self.generator = torch.Generator(ops.device).manual_seed(0)
        is_float32 = ops.dtype is torch.float32
        self.no_product = FLOAT32_SUMS if ops.activation_dtype is torch.float32 else _ROUNDED_RESULT
        self.one_product = FLOAT32_SUMS if is_float32 else max(_ONE_PRODUCT, self.no_product)
        self.chained_products = FLOAT32_SUMS if is_float32 else _ROUNDED_BETWEEN_PRODUCTS

    def tolerance(self, usual: float, *formats: WeightFormat | None) -> float:
        return _QUANTIZED_ACTIVATIONS if any(it and self.ops.quantizes_activations(it) for it in formats) else usual

    def batches(self, width: int, count: int = BATCH_ROWS) -> list[Tensor]:
        """Row numbers below `count`: all, some runs of them, and on a GPU all of them again and again."""
        spans = [(0, count), *(part for part in BATCH_PARTS if part[1] <= count)]
        spans += [(0, size) for size in GPU_BATCHES if self.is_gpu and size * width <= _MAX_RESULT_VALUES]
        return [self.arange(*span) % count for span in spans]

    def arange(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.device)

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).mul_(scale).bfloat16().float()

    def activations(self, *shape: int) -> Tensor:
        return self.randn(*shape).to(self.ops.activation_dtype)

    def matrix(self, outputs: int, inputs: int, form: WeightFormat | None = None) -> Weight:
        if form:
            return random_matrix(form, outputs, inputs, self.generator)
        return self.randn(outputs, inputs, scale=inputs**-0.5).bfloat16()


def relative_error(got: Tensor, want: Tensor) -> float:
    """The root-mean-square error, or a tenth of the worst element's if that is larger. NaN counts as infinite."""
    if got.shape != want.shape:
        return math.inf
    errors, size = (got.double() - want.double()).abs(), want.double().square().mean().sqrt() + 1e-30
    worst = torch.maximum(errors.square().mean().sqrt() / size, (errors / (size + want.abs())).max() / 10)
    return float(worst.nan_to_num(nan=math.inf, posinf=math.inf))


def check(
    op: str, sizes: str, run: Callable[[Rows], Tensor], want: Tensor, tolerance: float, batches: Sequence[Rows]
) -> Finding:
    """Compare `run` of the first batch, which has every row, with `want`, and that of each other with the first."""
    try:
        whole = run(batches[0])
        is_invariant = all(torch.equal(run(rows), whole[rows]) for rows in batches[1:])
        return Finding(op, sizes, relative_error(whole, want), tolerance, is_invariant)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        return Finding(op, sizes, math.inf, tolerance, False, " ".join(repr(error).split())[:300])
