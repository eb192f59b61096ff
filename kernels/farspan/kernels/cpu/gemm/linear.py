"""Linear layers on the CPU."""

from typing import NamedTuple

from torch import Tensor

from farspan.kernels.cpu.gemm.driver import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    Gate,
    Product,
    add_blocks,
    reserve_scratch,
    run_product,
    stage_rows,
)
from farspan.kernels.cpu.gemm.matmul import Operand, read_matmul, row_stride
from farspan.kernels.cpu.runtime.intrinsics import cdiv
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.thread_pool import out_of_room, reserve
from farspan.kernels.interface import PackedLinear

_STAGED_BYTES = 16 << 20  # more rows than fit are done in rounds


class _Linear(NamedTuple):
    matmul: int
    x: int
    rows: int
    weights: int
    scales: int  # or 0
    depth: int
    columns: int
    out: int


def linear(pool: ThreadPool, matmul: int, x: Tensor, weight: PackedLinear) -> Tensor:
    rows, depth, columns = x.shape[0], weight.in_features, weight.out_features
    out = new_result(rows, columns)
    start, scales = address(x, (rows, depth)), optional_address(weight.scales)
    _linear(pool, _Linear(matmul, start, rows, weight.data.data_ptr(), scales, depth, columns, out.data_ptr()))
    return out


@Kernel
def _linear(context: int, a: _Linear) -> int:
    matmul = read_matmul(a.matmul)
    stride = row_stride(matmul.rows, a.depth)
    most_blocks = cdiv(_STAGED_BYTES, BLOCK_ROWS * stride)
    per_round = most_blocks * BLOCK_ROWS
    scratch = reserve_scratch(context, matmul)
    staged = Operand(reserve(context, min(a.rows, per_round) * stride), stride)
    blocks = reserve(context, most_blocks * BLOCK_BYTES)
    if out_of_room(context):
        return 0
    for first in range(0, a.rows, per_round):
        rows = min(per_round, a.rows - first)
        stage_rows(context, matmul, staged, a.x + first * a.depth * 4, rows, a.depth, 0)
        out = Operand(a.out + first * a.columns * 4, a.columns * 4)
        product = Product(staged, a.weights, a.scales, a.depth, a.columns, out, 0, 0, Gate(0.0, 0.0, 0.0))
        run_product(context, matmul, product, blocks, add_blocks(blocks, 0, 0, 0, rows), scratch)
    return 0
