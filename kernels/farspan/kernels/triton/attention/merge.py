"""The merge of the ranks' partial attention on a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import cdiv
from farspan.kernels.triton.attention.softmax import NO_MAX, load_heads, normalized, store_heads
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.work import padded


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["partials"])
def _merge_ranks_kernel(
    partials: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    num_rows: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row < num_rows
    first, part_size = partials + row * (DIM + 1), num_rows.to(tl.int64) * (DIM + 1)
    row_max = tl.full((ROWS,), NO_MAX, tl.float32)
    for part in tl.static_range(PARTS):
        row_max = tl.maximum(row_max, tl.load(first + part * part_size + DIM, real, 0.0))
    row_sum, acc = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for part in tl.static_range(PARTS):
        weight = tl.exp(tl.load(first + part * part_size + DIM, real, 0.0) - row_max)
        row_sum += weight
        acc += weight[:, None] * load_heads(first + part * part_size, real, DIM, CHANNELS)
    if sinks is not None:
        row_sum += tl.exp(tl.load(sinks + row % HEADS) - row_max)
    store_heads(out + row * DIM, normalized(tl.where(row_sum == 0, 1.0, row_sum), acc), real, DIM)


def merge_attention(partials: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> Tensor:
    parts, num_tokens, heads, width = partials.shape
    out, rows = partials.new_empty(num_tokens, heads * (width - 1), dtype=dtype), tiles.rows_per_program(partials, 2)
    if num_tokens:
        _merge_ranks_kernel[(cdiv(num_tokens * heads, rows),)](
            partials.contiguous(), sinks, out, num_tokens * heads,
            PARTS=parts, HEADS=heads, DIM=width - 1, CHANNELS=padded(width - 1), ROWS=rows,
            num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
    return out
