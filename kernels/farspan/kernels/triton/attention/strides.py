"""Which tokens a rank has under context parallelism: those of the blocks `entry * STRIDE + offset`.

With a STRIDE of 1 these functions compile to nothing.
"""

import triton
import triton.language as tl

from farspan.kernels.specs import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def own_length(length: tl.tensor, offset: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """How many of a sequence's first `length` tokens the rank has."""
    if STRIDE > 1:
        entry = length // (STRIDE * _PAGE)
        length = entry * _PAGE + tl.minimum(tl.maximum(length - (entry * STRIDE + offset) * _PAGE, 0), _PAGE)
    return length


@triton.jit
def own_position(position: tl.tensor, offset: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """The place among the rank's tokens of the last that a query at `position` sees, or -1."""
    if STRIDE > 1:
        position = own_length(position + 1, offset, STRIDE) - 1
    return position


@triton.jit
def block_at(entry: tl.tensor, offset: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    if STRIDE > 1:
        entry = entry * STRIDE + offset
    return entry


@triton.jit
def entry_of(block: tl.tensor, offset: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """The table's entry for `block`, or -1 if the block is another rank's or is -1."""
    if STRIDE > 1:
        entry = block // STRIDE
        block = tl.where(entry * STRIDE + offset == block, entry, -1)
    return block
