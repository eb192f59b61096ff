"""The checks of the small ops between a layer's products: sums, gates, caps and the norms of a projection's columns."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.kernels.self_check.comparison import BATCH_ROWS, FLOAT32_SUMS, Bench, Finding, check
from farspan.kernels.shapes import ColumnNormShape, ElementwiseShape


def check_elementwise(bench: Bench, shape: ElementwiseShape) -> Iterator[Finding]:
    (x, y), batches = bench.activations(2, BATCH_ROWS, shape.width), bench.batches(4 * shape.width)

    def run(backend: Ops, rows: Tensor) -> Tensor:
        if shape.op == "soft_cap":
            return backend.soft_cap(x[rows].float(), 1.5)
        return backend.add(x[rows], y[rows], 0.75) if shape.op == "add" else backend.sigmoid_gate(x[rows], y[rows])

    want, tolerance = run(bench.reference, batches[0]), FLOAT32_SUMS if shape.op == "soft_cap" else bench.no_product
    yield check(shape.op, str(shape.width), partial(run, bench.ops), want, tolerance, batches)


def check_column_norm(bench: Bench, shape: ColumnNormShape) -> Iterator[Finding]:
    x, weight, widths = bench.activations(BATCH_ROWS, shape.columns), bench.randn(sum(shape.widths)), shape.widths
    x[:, : widths[0]] *= 4  # so that the two runs' means differ
    sizes, batches = f"{widths[0]} and {widths[1]} of {shape.columns}", bench.batches(shape.columns)
    means = bench.reference.mean_squares(x, widths)
    yield check(
        "mean_squares", sizes, lambda rows: bench.ops.mean_squares(x[rows], widths), means, FLOAT32_SUMS, batches
    )

    def normalize(backend: Ops, rows: Tensor) -> Tensor:
        result = x[rows]
        backend.normalize_columns(result, widths, means[rows], weight, 1e-6)
        return result

    want = normalize(bench.reference, batches[0])
    yield check("normalize_columns", sizes, partial(normalize, bench.ops), want, bench.no_product, batches)
