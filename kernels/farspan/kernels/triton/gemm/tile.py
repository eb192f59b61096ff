"""The tile of a matrix product that dense layers and experts share."""

import triton
import triton.language as tl


@triton.jit
def _accumulate(weights: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    if weights.dtype == x.dtype:
        total = tl.dot(weights, x, total, input_precision="ieee")
    else:
        # A float32 weight is the sum of three 16-bit ones, which keeps its precision on the matrix units.
        for _ in tl.static_range(3):
            part = weights.to(x.dtype)
            total = tl.dot(part, x, total)
            weights -= part.to(tl.float32)
    return total


@triton.jit
def load_tile(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, 0.0)


@triton.jit
def product_tile(
    x_rows: tl.tensor,
    weights: tl.tensor,
    column: tl.tensor,
    channels: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    GATE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The [columns, tokens] products of rows `column` of `weights` [N, K] with `x_rows`, over `channels` inputs.

    Weights are the left operand so that even one token runs on the same matrix instruction as thousands, and is
    summed in the same order. With a `GATE`, N up rows follow N gate rows, and their products are the second result.
    """
    EVEN: tl.constexpr = K % DEPTH == 0
    channel = tl.arange(0, DEPTH)
    if N // column.shape[0] * column.shape[0] != N:
        column = tl.minimum(column, N - 1)
    x_pointers = x_rows[None, :] + channel[:, None]
    weight_pointers = weights + column.to(tl.int64)[:, None] * K + channel[None, :]
    total = tl.zeros((column.shape[0], x_rows.shape[0]), tl.float32)
    up = tl.zeros_like(total)
    for done in range(0, channels, DEPTH):
        inside = channel < channels - done
        x = load_tile(x_pointers, inside[:, None], EVEN)
        total = _accumulate(load_tile(weight_pointers, inside[None, :], EVEN), x, total)
        if GATE is not None:
            up = _accumulate(load_tile(weight_pointers + N * K, inside[None, :], EVEN), x, up)
        x_pointers += DEPTH
        weight_pointers += DEPTH
    return total, up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """`GATE` is an `Activation`'s (alpha, limit, up_offset, cubic)."""
    gate = tl.where(gate > GATE[1], GATE[1], gate)  # unlike minimum, this lets NaN through
    up = tl.where(up > GATE[1], GATE[1], tl.where(up < -GATE[1], -GATE[1], up))
    slope = GATE[0] if GATE[3] == 0 else GATE[0] + GATE[3] * gate * gate
    return gate * tl.sigmoid(slope * gate) * (up + GATE[2])


@triton.jit
def tile_coordinates(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Walk bands of 16 row tiles column by column, so that programs running together share their inputs in L2."""
    band = index // (16 * column_tiles)
    height = tl.minimum(row_tiles - band * 16, 16)
    index -= band * 16 * column_tiles
    return band * 16 + index % height, index // height
