"""Experts on a GPU: group the tokens, run two grouped GEMMs, and add each token's results in slot order.

A choice is one (token, slot) pair, numbered `token * slots + slot`. Intermediate rows are stored by that number.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.formats.matrix import Weight, format_of
from farspan.kernels.formats.row_major import stacks_of
from farspan.kernels.interface import PackedExperts
from farspan.kernels.specs import Activation, cdiv
from farspan.kernels.triton.gemm.product import Biases, expert_biases, product, product_arguments
from farspan.kernels.triton.gemm.tile import tile_coordinates
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.work import locate, padded


@triton.jit(do_not_specialize=["num_tokens"])
def _group_kernel(
    ids: tl.tensor,
    groups: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.tensor,
    SLOTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """List one expert's choices in its row of `groups` [experts, tokens]."""
    expert = tl.program_id(0)
    count = 0
    for first in range(0, num_tokens * SLOTS, LANES):
        choice = first + tl.arange(0, LANES)
        mine = (tl.load(ids + choice, choice < num_tokens * SLOTS, -1) == expert).to(tl.int32)
        tl.store(groups + expert * num_tokens + count + tl.cumsum(mine, 0) - 1, choice, mine != 0)
        count += tl.sum(mine, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_product_kernel(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    weights: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    biases: tl.tensor | None,
    up_biases: tl.tensor | None,
    out: tl.tensor,
    groups: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATE: tl.constexpr,
    WIDE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    lane = tl.arange(0, LANES)
    work = tl.cdiv(tl.load(counts + lane, lane < EXPERTS, 0), ROWS) * COLUMN_TILES
    expert, index = locate(work, tl.cumsum(work, 0), tl.program_id(0))
    if expert >= EXPERTS:
        return
    count = tl.load(counts + expert)
    row_tile, column_tile = tile_coordinates(index, tl.cdiv(count, ROWS), COLUMN_TILES)
    member = row_tile * ROWS + tl.arange(0, ROWS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    choice = tl.load(groups + expert * num_tokens + tl.minimum(member, count - 1))
    row = (choice // CHOICES_PER_ROW).to(tl.int64)
    total = product(
        x, x_scales, row, weights, scales, zeros, row_scales, biases, up_biases, expert, column_tile * COLUMNS,
        N, K, COLUMNS, DEPTH, GATE, WIDE, CODE, GROUP, SPAN,
    )  # fmt: skip
    target = out + choice.to(tl.int64)[None, :] * N + column[:, None]
    tl.store(target, total.to(out.dtype.element_ty), (member < count)[None, :] & (column < N)[:, None])


@triton.jit(do_not_specialize=["num_tokens"])
def _combine_kernel(
    results: tl.tensor,
    ids: tl.tensor | None,  # if some may have no expert, and so no result
    weights: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < num_tokens) & (column < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(SLOTS):
        choice = token * SLOTS + slot
        if ids is None:
            result = tl.load(results + choice * WIDTH + column, inside, 0.0).to(tl.float32)
            total += result * tl.load(weights + choice, token < num_tokens, 0.0)
        else:
            ran = tl.load(ids + choice, token < num_tokens, -1) >= 0
            result = tl.load(results + choice * WIDTH + column, inside & ran, 0.0).to(tl.float32)
            total += result * tl.load(weights + choice, ran, 0.0)
    tl.store(out + token * WIDTH + column, total.to(out.dtype.element_ty), inside)


def moe(
    chip: Chip,
    x: Tensor,
    experts: PackedExperts,
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    out_dtype: torch.dtype | None,
    total_experts: int | None,
) -> Tensor:
    num_tokens, num_slots = ids.shape
    out = torch.empty_like(x, dtype=out_dtype)
    if not num_tokens:
        return out
    num_choices = num_tokens * num_slots
    max_active = min(experts.count, num_choices)
    # Tiles are sized for a busy expert, since a second tile would read that expert's weights again.
    own_choices = cdiv(num_choices * experts.count, total_experts or experts.count)  # if routing is even
    busy_count, active = min(num_tokens, cdiv(3 * own_choices, 2 * experts.count)), min(experts.count, own_choices)
    groups, counts = ids.new_empty(experts.count, num_tokens), ids.new_empty(experts.count)
    _group_kernel[(experts.count,)](
        ids, groups, counts, num_tokens, SLOTS=num_slots, LANES=2048, num_warps=8, enable_fp_fusion=False
    )

    def multiply(rows: Tensor, stack: Weight, biases: Biases, out_features: int, gate: Activation | None) -> Tensor:
        shape = active, out_features, rows.shape[1]
        tile = tiles.product_tile(chip, x.dtype, busy_count, shape, gate is not None, format_of(stack))
        row_tiles = max_active + (num_choices - max_active) // tile.rows
        result = x.new_empty(num_choices, out_features)
        _grouped_product_kernel[(row_tiles * cdiv(out_features, tile.columns),)](
            out=result, groups=groups, counts=counts, num_tokens=num_tokens,
            EXPERTS=experts.count, CHOICES_PER_ROW=num_choices // len(rows), LANES=padded(experts.count),
            **product_arguments(chip, tile, rows, stack, gate, biases),
        )  # fmt: skip
        return result

    (gate_up, down), (gate_up_biases, down_biases) = stacks_of(experts), expert_biases(experts)
    gated = multiply(x, gate_up, gate_up_biases, experts.width, activation)
    results = multiply(gated, down, down_biases, experts.hidden_size, None)
    rows, columns = tiles.rows_per_program(x, 1), min(1024, padded(experts.hidden_size))
    _combine_kernel[cdiv(num_tokens, rows), cdiv(experts.hidden_size, columns)](
        results, ids if total_experts else None, weights, out, num_tokens,
        SLOTS=num_slots, WIDTH=experts.hidden_size, ROWS=rows, COLUMNS=columns, enable_fp_fusion=False,
    )  # fmt: skip
    return out
