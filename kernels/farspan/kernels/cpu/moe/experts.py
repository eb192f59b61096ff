"""Experts on the CPU: rows are sorted by expert, so that each expert's weights are read once."""

from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.cpu.gemm.description import FLOAT32, layout_bytes
from farspan.kernels.cpu.gemm.driver import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    LEAST_CHUNK_OUTPUTS,
    Gate,
    Product,
    add_blocks,
    pack_a_rows,
    reserve_scratch,
    run_product,
)
from farspan.kernels.cpu.gemm.matmul import Matmul, Operand, from_row, matmul_address, pack_a, read_matmul, row_stride
from farspan.kernels.cpu.gemm.weights import PanelExperts
from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, int32s, int64s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve
from farspan.kernels.specs import NO_EXPERT, Activation

_WORKSPACE_BYTES = 32 << 20  # more tokens than fit are done in rounds
_ROWS_PER_EXPERT = 64  # but a round is never so short that reading the weights takes most of its time
_TOKENS_PER_TASK = 8


class _Experts(NamedTuple):
    gate_up_matmul: int
    down_matmul: int
    x: int
    tokens: int
    gate_up: int
    down: int
    gate_up_scales: int  # or 0
    down_scales: int
    gate_bias: int  # all three, or none
    up_bias: int
    down_bias: int
    stacked: int  # experts in the stack
    hidden: int
    width: int
    ids: int  # or 0 for a dense MLP
    weights: int
    choices: int  # experts for each token
    lowest_id: int
    gate: Gate
    out: int


def run_experts(
    pool: ThreadPool,
    x: Tensor,
    experts: PanelExperts,
    routed: tuple[Tensor, Tensor] | None,
    activation: Activation,
    partial: bool = False,
) -> Tensor:
    """Run each row's experts. `routed` holds expert ids and weights; without it every row takes the first expert."""
    tokens, ids, weights, choices = x.shape[0], 0, 0, 1
    if routed is not None:
        choices = routed[0].shape[1]
        ids, weights = address(routed[0], (tokens, choices), torch.int32), address(routed[1], (tokens, choices))
    out, biases = new_result(tokens, experts.hidden_size), experts.biases
    arguments = _Experts(
        gate_up_matmul=matmul_address(experts.gate_up.gemm),
        down_matmul=matmul_address(experts.down.gemm),
        x=address(x, (tokens, experts.hidden_size)),
        tokens=tokens,
        gate_up=experts.gate_up.data.data_ptr(),
        down=experts.down.data.data_ptr(),
        gate_up_scales=optional_address(experts.gate_up.scales),
        down_scales=optional_address(experts.down.scales),
        gate_bias=address(biases.gate, (experts.count, experts.width)) if biases else 0,
        up_bias=address(biases.up, (experts.count, experts.width)) if biases else 0,
        down_bias=address(biases.down, (experts.count, experts.hidden_size)) if biases else 0,
        stacked=experts.count,
        hidden=experts.hidden_size,
        width=experts.width,
        ids=ids,
        weights=weights,
        choices=choices,
        lowest_id=NO_EXPERT if partial else 0,
        gate=Gate(activation.alpha, activation.cubic, activation.limit, activation.up_offset),
        out=out.data_ptr(),
    )
    if _experts(pool, arguments):
        raise IndexError(f"an expert id is out of range for {experts.count} experts")
    return out


@Kernel
def _experts(context: int, a: _Experts) -> int:
    if a.tokens == 0:
        return 0
    for pair in range(a.tokens * a.choices if a.ids else 0):
        if not a.lowest_id <= int32s(a.ids)[pair] < a.stacked:
            return 1
    matmul, down_matmul = read_matmul(a.gate_up_matmul), read_matmul(a.down_matmul)
    input_stride, gated_stride = row_stride(matmul.rows, a.hidden), row_stride(down_matmul.rows, a.width)
    output_stride = max(row_stride(FLOAT32, a.hidden), input_stride)
    # A task may have too few of a row's columns to pack a whole block. Such rows stay float32 until a separate pass.
    packs_out = int(matmul.pack_a == down_matmul.pack_a and LEAST_CHUNK_OUTPUTS % matmul.rows.block_k == 0)
    unpacked_stride = 0 if packs_out else 4 * a.width
    pair_bytes = output_stride + gated_stride + unpacked_stride
    max_pairs = max(_WORKSPACE_BYTES // pair_bytes, _ROWS_PER_EXPERT * a.stacked)
    per_round = cdiv(a.tokens, cdiv(a.tokens * a.choices, max_pairs))
    pairs = per_round * a.choices

    scratch, down_scratch = reserve_scratch(context, matmul), reserve_scratch(context, down_matmul)
    inputs = Operand(reserve(context, pairs * output_stride), input_stride)  # later overwritten by the outputs
    gated = Operand(reserve(context, pairs * gated_stride), gated_stride)
    unpacked = Operand(reserve(context, pairs * unpacked_stride), unpacked_stride) if unpacked_stride else gated
    blocks = reserve(context, (a.stacked + pairs // BLOCK_ROWS) * BLOCK_BYTES)
    places, cursors = reserve(context, pairs * 8), reserve(context, a.stacked * 8)
    if out_of_workspace(context):
        return 0

    for first in range(0, a.tokens, per_round):
        tokens, offset = min(per_round, a.tokens - first), first * a.hidden * 4
        if a.ids:
            count, rows = _sort(a, a.ids + first * a.choices * 4, tokens, blocks, places, cursors)
            parallel(context, _scatter, cdiv(tokens, _TOKENS_PER_TASK), (a, matmul, first, tokens, inputs, places))
            outputs = Operand(inputs.start, output_stride)
        else:
            count, rows = add_blocks(blocks, 0, 0, 0, tokens), tokens
            outputs = Operand(a.out + offset, a.hidden * 4)
            pack_a_rows(context, matmul, inputs, a.x + offset, rows, a.hidden)
        gate_up = Product(
            inputs,
            a.gate_up,
            a.gate_up_scales,
            a.hidden,
            a.width,
            unpacked,
            packs_out,
            a.gate_bias,
            a.up_bias,
            1,
            a.gate,
        )
        run_product(context, matmul, gate_up, blocks, count, scratch)
        if unpacked_stride:
            pack_a_rows(context, down_matmul, gated, unpacked.start, rows, a.width)
        down = Product(gated, a.down, a.down_scales, a.width, a.hidden, outputs, 0, a.down_bias, 0, 0, a.gate)
        run_product(context, down_matmul, down, blocks, count, down_scratch)
        if a.ids:
            parallel(context, _combine, cdiv(tokens, _TOKENS_PER_TASK), (a, first, tokens, outputs, places))
    return 0


@native
def _sort(a: _Experts, ids: int, tokens: int, blocks: int, places: int, cursors: int) -> tuple[int, int]:
    """Give each (token, choice) pair a row, with an expert's rows together. Returns the block and row counts.

    `places` gets each pair's row, or -1 if it has no expert.
    """
    cursor = int64s(cursors)
    for expert in range(a.stacked):
        cursor[expert] = 0
    for pair in range(tokens * a.choices):
        if int32s(ids)[pair] != NO_EXPERT:
            cursor[int32s(ids)[pair]] += 1
    first_row = count = 0
    for expert in range(a.stacked):
        count = add_blocks(blocks, count, expert, first_row, cursor[expert])
        cursor[expert], first_row = first_row, first_row + cursor[expert]
    for pair in range(tokens * a.choices):
        expert, row = int32s(ids)[pair], -1
        if expert != NO_EXPERT:
            row = cursor[expert]
            cursor[expert] = row + 1
        int64s(places)[pair] = row
    return count, first_row


@native
def _scatter(
    task: int, _: int, a: _Experts, matmul: Matmul, first: int, tokens: int, inputs: Operand, places: int
) -> None:
    """Pack each token for its first expert, and copy that for the others."""
    words = cdiv(layout_bytes(matmul.rows, a.hidden), 8)
    for token in range(task * _TOKENS_PER_TASK, min(tokens, (task + 1) * _TOKENS_PER_TASK)):
        packed = 0
        for pair in range(token * a.choices, (token + 1) * a.choices):
            if int64s(places)[pair] < 0:
                continue
            row = from_row(inputs, int64s(places)[pair]).start
            if packed:
                for word in range(words):
                    int64s(row)[word] = int64s(packed)[word]
            else:
                pack_a(matmul, row, a.x + (first + token) * a.hidden * 4, a.hidden, 1.0)
                packed = row


@native
def _combine(task: int, _: int, a: _Experts, first: int, tokens: int, outputs: Operand, places: int) -> None:
    """Add each token's expert outputs in the order in which they were chosen."""
    for token in range(task * _TOKENS_PER_TASK, min(tokens, (task + 1) * _TOKENS_PER_TASK)):
        out = float32s(a.out + (first + token) * a.hidden * 4)
        for i in range(a.hidden):
            out[i] = 0.0
        for pair in range(token * a.choices, (token + 1) * a.choices):
            if int64s(places)[pair] < 0:
                continue
            weight = float32s(a.weights)[first * a.choices + pair]
            output = float32s(outputs.start + int64s(places)[pair] * outputs.stride)
            for i in range(a.hidden):
                out[i] += weight * output[i]
