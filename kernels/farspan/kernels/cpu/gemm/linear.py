"""Linear layers on the CPU."""

from typing import NamedTuple

from torch import Tensor

from farspan.kernels.cpu.gemm.driver import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    Gate,
    Product,
    add_blocks,
    pack_a_rows,
    reserve_scratch,
    run_product,
)
from farspan.kernels.cpu.gemm.matmul import Operand, matmul_address, read_matmul, row_stride
from farspan.kernels.cpu.gemm.weights import PanelLinear
from farspan.kernels.cpu.runtime.intrinsics import cdiv
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, reserve

_PACKED_BYTES = 16 << 20  # more rows than fit are done in rounds


class _Linear(NamedTuple):
    matmul: int
    x: int
    rows: int
    weights: int
    scales: int  # or 0
    bias: int  # or 0
    k: int
    columns: int
    out: int


def linear(pool: ThreadPool, x: Tensor, weight: PanelLinear) -> Tensor:
    rows, k, columns = x.shape[0], weight.in_features, weight.out_features
    out = new_result(rows, columns)
    panels = weight.panels
    matmul, start, scales = matmul_address(panels.gemm), address(x, (rows, k)), optional_address(panels.scales)
    bias = optional_address(weight.bias, (columns,))
    _linear(pool, _Linear(matmul, start, rows, panels.data.data_ptr(), scales, bias, k, columns, out.data_ptr()))
    return out


@Kernel
def _linear(context: int, a: _Linear) -> int:
    matmul = read_matmul(a.matmul)
    stride = row_stride(matmul.rows, a.k)
    max_blocks = cdiv(_PACKED_BYTES, BLOCK_ROWS * stride)
    per_round = max_blocks * BLOCK_ROWS
    scratch = reserve_scratch(context, matmul)
    packed = Operand(reserve(context, min(a.rows, per_round) * stride), stride)
    blocks = reserve(context, max_blocks * BLOCK_BYTES)
    if out_of_workspace(context):
        return 0
    for first in range(0, a.rows, per_round):
        rows = min(per_round, a.rows - first)
        pack_a_rows(context, matmul, packed, a.x + first * a.k * 4, rows, a.k)
        out = Operand(a.out + first * a.columns * 4, a.columns * 4)
        product = Product(packed, a.weights, a.scales, a.k, a.columns, out, 0, a.bias, 0, 0, Gate(0.0, 0.0, 0.0, 0.0))
        run_product(context, matmul, product, blocks, add_blocks(blocks, 0, 0, 0, rows), scratch)
    return 0
