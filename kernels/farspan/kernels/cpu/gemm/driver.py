"""The cache-blocked GEMM that linear layers, MLPs and experts share, as tasks for the thread pool."""

from typing import NamedTuple

from farspan.kernels.cpu.gemm.description import CHUNK_K, OVERWRITE, RESUME, layout_bytes
from farspan.kernels.cpu.gemm.matmul import (
    Matmul,
    Operand,
    from_row,
    multiply,
    open_panels,
    pack_a,
    packed_panel_bytes,
    read_matmul,
)
from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, int64s, invoke, native
from farspan.kernels.cpu.runtime.thread_pool import parallel, reserve, thread_count

BLOCK_ROWS = 192  # at most, so that a block of rows stays in cache for all panels
BLOCK_BYTES = 24  # a block is three words: which matrix of the stack, the first row, the row count
LEAST_CHUNK_OUTPUTS = 32
_CHUNK_COLUMNS = 128  # at most
_CHUNK_BYTES = 128 << 10  # of panels that stay in L2 for all rows
_TASKS_PER_THREAD = 16
_LONG_TASKS_PER_THREAD = 4
_MAX_BALANCED_ROWS = 64
_PACKED_BYTES_PER_TASK = 64 << 10
_SUMS_STRIDE = 4 * _CHUNK_COLUMNS + 64
_SUMS_BYTES = BLOCK_ROWS * _SUMS_STRIDE


class Gate(NamedTuple):
    alpha: float
    cubic: float
    limit: float
    up_offset: float


class Product(NamedTuple):
    """`out = rows @ weights.T + bias`. If `gated`, panels alternate between gate and up."""

    rows: Operand  # packed
    weights: int  # a stack of packed matrices
    scales: int  # the weights' scales, if they are stored separately
    k: int
    columns: int  # of `out`
    out: Operand
    packs_out: int  # whether `out` gets packed rows, whose blocks must divide `LEAST_CHUNK_OUTPUTS`, or float32 ones
    bias: int  # [stack, columns] float32, or 0; the gate's if `gated`
    up_bias: int
    gated: int
    gate: Gate


@native
def reserve_scratch(context: int, matmul: Matmul) -> Operand:
    """Reserve each thread's scratch memory: a block's sums, and then a chunk's packed panels."""
    size = _SUMS_BYTES + _CHUNK_COLUMNS // matmul.width * packed_panel_bytes(_for_rows(matmul, BLOCK_ROWS), CHUNK_K)
    return Operand(reserve(context, thread_count(context) * size), size)


@native
def _for_rows(matmul: Matmul, rows: int) -> Matmul:
    return read_matmul(matmul.for_many_rows) if matmul.for_many_rows and rows >= matmul.many_rows else matmul


@native
def add_blocks(blocks: int, count: int, matrix: int, first_row: int, rows: int) -> int:
    """Append the blocks that multiply these rows by one matrix. Returns the new count."""
    added = cdiv(rows, BLOCK_ROWS)
    for index in range(added):
        block, offset = int64s(blocks + (count + index) * BLOCK_BYTES), rows * index // added
        block[0], block[1], block[2] = matrix, first_row + offset, rows * (index + 1) // added - offset
    return count + added


@native
def pack_a_rows(context: int, matmul: Matmul, target: Operand, source: int, rows: int, k: int) -> None:
    """Pack float32 rows in parallel."""
    per_task = cdiv(_PACKED_BYTES_PER_TASK, 4 * k)
    parallel(context, _pack_a_task, cdiv(rows, per_task), (matmul, target, source, rows, k, per_task))


@native
def _pack_a_task(
    task: int, _: int, matmul: Matmul, target: Operand, source: int, rows: int, k: int, per_task: int
) -> None:
    for row in range(task * per_task, min(rows, (task + 1) * per_task)):
        pack_a(matmul, target.start + row * target.stride, source + row * 4 * k, k, 1.0)


@native
def run_product(
    context: int, matmul: Matmul, product: Product, blocks: int, block_count: int, scratch: Operand
) -> None:
    if block_count == 0:
        return
    chunks = cdiv(_panel_count(matmul, product), _chunk_panels(matmul, product))
    # Where reading and multiplying take about as long, a task needs a next chunk to prefetch, so that they overlap.
    is_balanced = block_count == 1 and 2 * matmul.tile_rows <= int64s(blocks)[2] <= _MAX_BALANCED_ROWS
    per_thread = _LONG_TASKS_PER_THREAD if is_balanced else _TASKS_PER_THREAD
    splits = min(chunks, cdiv(per_thread * thread_count(context), block_count))
    parallel(context, _product_task, block_count * splits, (matmul, product, blocks, splits, scratch))


@native
def _panel_count(matmul: Matmul, product: Product) -> int:
    return cdiv(product.columns, matmul.width) << product.gated


@native
def _chunk_panels(matmul: Matmul, product: Product) -> int:
    columns = _CHUNK_COLUMNS
    if min(product.k, CHUNK_K) * _for_rows(matmul, BLOCK_ROWS).panels.value_bytes * columns > _CHUNK_BYTES:
        columns //= 2
    return max(columns // matmul.width, 1 << product.gated)


@native
def _product_task(
    task: int, thread: int, matmul: Matmul, product: Product, blocks: int, splits: int, scratch: Operand
) -> None:
    """One block of rows times a run of chunks of panels."""
    block, split = int64s(blocks + task // splits * BLOCK_BYTES), task % splits
    matrix, first_row, rows = block[0], block[1], block[2]
    panels, per_chunk = _panel_count(matmul, product), _chunk_panels(matmul, product)
    chunks, panel_stride = cdiv(panels, per_chunk), layout_bytes(matmul.stored, product.k) * matmul.width
    a, out = from_row(product.rows, first_row), from_row(product.out, first_row)
    spare, tiles = Operand(from_row(scratch, thread).start, _SUMS_STRIDE), _for_rows(matmul, rows)
    # A lone tile that decodes in registers reuses nothing, and streams best through whole panels.
    chunk_k = product.k if tiles.has_column_scales and not tiles.pack_b and rows <= tiles.tile_rows else CHUNK_K
    looks_ahead = rows > tiles.tile_rows and not tiles.pack_b  # each part of a panel's inputs prefetches the next

    first_chunk, end_chunk = chunks * split // splits, chunks * (split + 1) // splits
    for chunk in range(first_chunk, end_chunk):
        first_panel = chunk * per_chunk
        count = min(per_chunk, panels - first_panel)
        first_column = (first_panel >> product.gated) * matmul.width
        columns = min((count >> product.gated) * matmul.width, product.columns - first_column)
        direct = columns == count * matmul.width
        sums = Operand(out.start + 4 * first_column, out.stride) if direct else spare
        b = Operand(product.weights + (matrix * panels + first_panel) * panel_stride, panel_stride)
        next_chunk = b.start + count * b.stride if chunk + 1 < end_chunk else 0

        for start in range(0, product.k, chunk_k):
            k, mode = min(chunk_k, product.k - start), RESUME if start else OVERWRITE
            a_part = Operand(a.start + layout_bytes(matmul.rows, start), a.stride)
            stored = Operand(b.start + layout_bytes(matmul.stored, start) * matmul.width, b.stride)
            prefetch_ptr = next_chunk if looks_ahead or product.k <= CHUNK_K else 0
            if looks_ahead and start + k < product.k:
                prefetch_ptr = stored.start + layout_bytes(matmul.stored, k) * matmul.width
            scales = product.scales + (stored.start - product.weights) // max(1, matmul.weights_per_scale)
            if matmul.has_column_scales:
                scales = product.scales + (matrix * panels + first_panel) * matmul.width * 4
            b_part = open_panels(tiles, stored, count, k, scales, spare.start + _SUMS_BYTES, prefetch_ptr)
            is_cold = (chunk == first_chunk and not (looks_ahead and start)) or rows <= tiles.tile_rows
            multiply(tiles, a_part, rows, b_part, count, k, sums, mode, scales, prefetch_ptr, is_cold)

        if product.bias:
            _add_biases(product, matrix * product.columns + first_column, columns, matmul.width, sums, rows)
        for row in range(0 if direct else rows):
            source, target = from_row(spare, row).start, from_row(out, row).start
            if product.gated:
                alpha, cubic, limit, up_offset = product.gate
                invoke(matmul.activate, (source, count // 2, matmul.width, alpha, cubic, limit, up_offset))
            if product.packs_out:
                pack_a(matmul, target + layout_bytes(matmul.rows, first_column), source, columns, 1.0)
            else:
                for column in range(columns):
                    float32s(target)[first_column + column] = float32s(source)[column]


@native
def _add_biases(product: Product, first: int, columns: int, panel_width: int, sums: Operand, rows: int) -> None:
    """Add `columns` biases, from number `first` on, to each row of a chunk's sums."""
    run = panel_width if product.gated else columns
    for part in range(cdiv(columns, run) << product.gated):
        column = (part >> product.gated) * run
        bias = float32s((product.up_bias if part & product.gated else product.bias) + 4 * (first + column))
        for row in range(rows):
            target = float32s(from_row(sums, row).start + 4 * part * run)
            for i in range(min(run, columns - column)):
                target[i] += bias[i]
