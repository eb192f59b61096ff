"""The blocked matrix product that linear layers, MLPs and experts share, as tasks for the pool."""

from typing import NamedTuple

from farspan.kernels.cpu.gemm.matmul import Matmul, Operand, multiply, panel_bytes, stage, staged_bytes
from farspan.kernels.cpu.gemm.tiles.fma import OVERWRITE, RESUME
from farspan.kernels.cpu.runtime.intrinsics import ceil_div, float32s, int64s, invoke, native
from farspan.kernels.cpu.runtime.thread_pool import parallel, thread_count
from farspan.kernels.formats.mxfp8 import BLOCK

BLOCK_ROWS = 192  # at most, so that a block of rows stays in cache while the panels pass
BLOCK_BYTES = 24  # a block is three words: which matrix of the stack, the first row, the row count
_CHUNK_COLUMNS = 128  # at most
_CHUNK_BYTES = 128 << 10  # of panels that stay in the level 2 cache while the rows pass
_CHUNK_DEPTH = 1024
_TASKS_PER_THREAD = 16
_STAGED_BYTES_PER_TASK = 64 << 10
_SCRATCH_STRIDE = 4 * _CHUNK_COLUMNS + 64
SCRATCH_BYTES = BLOCK_ROWS * _SCRATCH_STRIDE  # for each thread


class Gate(NamedTuple):
    alpha: float
    limit: float
    up_offset: float


class Product(NamedTuple):
    """`out = rows @ weights.T`. If `gated`, panels alternate between gate and up, and `out` gets staged rows.

    In fixed point they are float32 still, since a block is wider than a task's columns.
    """

    rows: Operand  # staged
    weights: int  # a stack of packed matrices
    scales: int  # theirs, if they are MXFP8
    depth: int
    columns: int  # of `out`
    out: Operand
    gated: int
    gate: Gate


@native
def add_blocks(blocks: int, count: int, matrix: int, first_row: int, rows: int) -> int:
    """Append the blocks that multiply these rows by one matrix. Returns the new count."""
    added = ceil_div(rows, BLOCK_ROWS)
    for index in range(added):
        block, offset = int64s(blocks + (count + index) * BLOCK_BYTES), rows * index // added
        block[0], block[1], block[2] = matrix, first_row + offset, rows * (index + 1) // added - offset
    return count + added


@native
def stage_rows(context: int, matmul: Matmul, target: Operand, source: int, rows: int, depth: int, order: int) -> None:
    """Stage float32 rows. `order` is the address of each target row's source row, or 0 for the same row."""
    per_task = ceil_div(_STAGED_BYTES_PER_TASK, 4 * depth)
    parallel(context, _stage_task, ceil_div(rows, per_task), (matmul, target, source, rows, depth, order, per_task))


@native
def _stage_task(
    task: int, _: int, matmul: Matmul, target: Operand, source: int, rows: int, depth: int, order: int, per_task: int
) -> None:
    for row in range(task * per_task, min(rows, (task + 1) * per_task)):
        source_row = int64s(order)[row] if order else row
        stage(matmul, target.start + row * target.stride, source + source_row * 4 * depth, depth, matmul.row_scale)


@native
def run_product(context: int, matmul: Matmul, product: Product, blocks: int, block_count: int, scratch: int) -> None:
    """`scratch` holds `SCRATCH_BYTES` for each thread."""
    if block_count == 0:
        return
    chunks = ceil_div(_panel_count(matmul, product), _chunk_panels(matmul, product))
    splits = min(chunks, ceil_div(_TASKS_PER_THREAD * thread_count(context), block_count))
    parallel(context, _product_task, block_count * splits, (matmul, product, blocks, splits, scratch))


@native
def _panel_count(matmul: Matmul, product: Product) -> int:
    return ceil_div(product.columns, matmul.width) << product.gated


@native
def _chunk_panels(matmul: Matmul, product: Product) -> int:
    columns = _CHUNK_COLUMNS
    if min(product.depth, _CHUNK_DEPTH) * matmul.weight_bytes * columns > _CHUNK_BYTES:
        columns //= 2
    return max(columns // matmul.width, 1 << product.gated)


@native
def _product_task(
    task: int, thread: int, matmul: Matmul, product: Product, blocks: int, splits: int, scratch: int
) -> None:
    """One block of rows times a run of chunks of panels."""
    block, split = int64s(blocks + task // splits * BLOCK_BYTES), task % splits
    matrix, first_row, rows = block[0], block[1], block[2]
    panels, per_chunk = _panel_count(matmul, product), _chunk_panels(matmul, product)
    chunks, panel_stride = ceil_div(panels, per_chunk), panel_bytes(matmul, product.depth)
    a = product.rows.start + first_row * product.rows.stride
    out = product.out.start + first_row * product.out.stride
    spare = Operand(scratch + thread * SCRATCH_BYTES, _SCRATCH_STRIDE)

    for chunk in range(chunks * split // splits, chunks * (split + 1) // splits):
        first_panel = chunk * per_chunk
        count = min(per_chunk, panels - first_panel)
        first_column = (first_panel >> product.gated) * matmul.width
        columns = min((count >> product.gated) * matmul.width, product.columns - first_column)
        direct = columns == count * matmul.width
        sums = Operand(out + 4 * first_column, product.out.stride) if direct else spare
        b = product.weights + (matrix * panels + first_panel) * panel_stride
        following = b + count * panel_stride if product.depth <= _CHUNK_DEPTH else 0

        for start in range(0, product.depth, _CHUNK_DEPTH):
            depth = min(_CHUNK_DEPTH, product.depth - start)
            a_part = Operand(a + staged_bytes(matmul, start), product.rows.stride)
            b_part = Operand(b + panel_bytes(matmul, start), panel_stride)
            scales, mode = product.scales + (b_part.start - product.weights) // BLOCK, RESUME if start else OVERWRITE
            multiply(matmul, a_part, rows, b_part, scales, count, depth, sums, mode, following)

        for row in range(0 if direct else rows):
            source, target = spare.start + row * spare.stride, out + row * product.out.stride
            if product.gated:
                gate = product.gate
                invoke(matmul.activate, (source, count // 2, matmul.width, gate.alpha, gate.limit, gate.up_offset))
            if product.gated and not matmul.fixed:
                stage(matmul, target + first_column * matmul.row_bytes, source, columns, matmul.row_scale)
            else:
                for column in range(columns):
                    float32s(target)[first_column + column] = float32s(source)[column]
