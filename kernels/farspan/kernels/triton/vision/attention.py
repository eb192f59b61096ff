"""Bidirectional attention on a GPU. A program takes one head's tile of queries through the keys in ascending order."""

import math

import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import cdiv
from farspan.kernels.triton.attention.softmax import empty_partial, load_heads, normalized, store_heads
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.work import padded


@triton.jit(do_not_specialize=["num_rows"])
def _axial_rope_kernel(
    projected: tl.tensor,
    cos_sin: tl.tensor,
    num_rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rotate one head of the queries or keys in place."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    pair = tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (pair < PAIRS)
    angles, place = cos_sin + row * (2 * PAIRS) + pair, projected + (row * (3 * HEADS) + tl.program_id(1)) * DIM + pair
    cos, sin = tl.load(angles, inside), tl.load(angles + PAIRS, inside)
    first, second = tl.load(place, inside).to(tl.float32), tl.load(place + PAIRS, inside).to(tl.float32)
    tl.debug_barrier()  # a small tile may be held by several threads, and all must read before any writes
    tl.store(place, (first * cos - second * sin).to(projected.dtype.element_ty), inside)
    tl.store(place + PAIRS, (second * cos + first * sin).to(projected.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["num_rows"])
def _bidirectional_kernel(
    projected: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    num_rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A head is read as `FRONT` channels and then `BACK`, if any: 80 costs 64 + 16, not 128."""
    WIDTH: tl.constexpr = HEADS * DIM
    row, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DIM
    query_rows = projected + tl.minimum(row, num_rows - 1) * (3 * WIDTH) + head
    queries = load_heads(query_rows, None, DIM, FRONT)
    row_max, row_sum, acc = empty_partial(ROWS, FRONT)
    if BACK > 0:
        back_queries = load_heads(query_rows + FRONT, None, DIM - FRONT, BACK)
        back_acc = tl.zeros((ROWS, BACK), tl.float32)
    for first in range(0, num_rows, KEYS):
        key = first + tl.arange(0, KEYS)
        key_rows = projected + tl.minimum(key, num_rows - 1).to(tl.int64) * (3 * WIDTH) + (WIDTH + head)
        scores = tl.dot(queries, tl.trans(load_heads(key_rows, None, DIM, FRONT)), input_precision="ieee")
        if BACK > 0:
            back_keys = load_heads(key_rows + FRONT, None, DIM - FRONT, BACK)
            scores = tl.dot(back_queries, tl.trans(back_keys), scores, input_precision="ieee")
        scores = tl.where((key < num_rows)[None, :], scores * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        rounded, values = weights.to(queries.dtype), load_heads(key_rows + WIDTH, None, DIM, FRONT)
        acc = tl.dot(rounded, values, acc * rescale[:, None], input_precision="ieee")
        if BACK > 0:
            back_values = load_heads(key_rows + (WIDTH + FRONT), None, DIM - FRONT, BACK)
            back_acc = tl.dot(rounded, back_values, back_acc * rescale[:, None], input_precision="ieee")
    out_rows = out + row * WIDTH + head
    store_heads(out_rows, normalized(row_sum, acc), row < num_rows, DIM)
    if BACK > 0:
        store_heads(out_rows + FRONT, normalized(row_sum, back_acc), row < num_rows, DIM - FRONT)


def attention(chip: Chip, projected: Tensor, num_heads: int, cos_sin: Tensor | None) -> Tensor:
    num_rows, head_dim = len(projected), projected.shape[1] // (3 * num_heads)
    if cos_sin is not None:
        pairs, rows = cos_sin.shape[1] // 2, tiles.rows_per_program(projected, 16)
        _axial_rope_kernel[cdiv(num_rows, rows), 2 * num_heads](
            projected, cos_sin, num_rows,
            HEADS=num_heads, DIM=head_dim, PAIRS=pairs, ROWS=rows, COLUMNS=padded(pairs), enable_fp_fusion=False,
        )  # fmt: skip
    front = max(16, 1 << head_dim.bit_length() - 1)
    back = padded(head_dim - front, 16) if head_dim > front else 0
    out = projected.new_empty(num_rows, num_heads * head_dim)
    tile = tiles.attention_tile(chip, projected.dtype, group_size=1, decode=False)
    _bidirectional_kernel[cdiv(num_rows, tile.rows), num_heads](
        projected, out, head_dim**-0.5 * math.log2(math.e), num_rows,
        HEADS=num_heads, DIM=head_dim, FRONT=front, BACK=back, ROWS=tile.rows, KEYS=tile.columns, **tile.options(chip),
    )  # fmt: skip
    return out
