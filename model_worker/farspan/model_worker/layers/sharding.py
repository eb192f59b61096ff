"""How a model is divided among ranks. The residual stream is whole, and the same to the bit, on every rank."""

import math
from dataclasses import dataclass

from farspan.kernels.specs import cdiv


class IndivisibleError(Exception):
    """A layer cannot be divided among that many ranks. The message continues `--tensor-parallel-size N`."""


@dataclass(frozen=True, slots=True)
class Split:
    """A dimension's length, and the indices that this rank has."""

    whole: int
    own: range

    @staticmethod
    def unsplit(length: int) -> "Split":
        return Split(length, range(length))

    @property
    def is_first(self) -> bool:
        """Of the ranks that sum over this dimension, the first adds the bias."""
        return self.own.start == 0

    def times(self, size: int) -> "Split":
        """With `size` elements in place of each, such as the channels of each head."""
        return Split(self.whole * size, range(self.own.start * size, self.own.stop * size))


@dataclass(frozen=True, slots=True)
class BlockSplit:
    """The blocks of a cache that a rank keeps under context parallelism: every `stride`-th, from `offset` on.

    The scheduler gives a block a page of the same residue, and the rank stores that page at `page // stride`.
    """

    stride: int = 1
    offset: int = 0

    def holds(self, page: int) -> bool:
        return page % self.stride == self.offset


ALL_BLOCKS = BlockSplit()


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank of a tensor-parallel group. The default is the whole model."""

    rank: int = 0
    size: int = 1
    expert_parallel: bool = False  # a rank holds some experts whole, in place of a slice of each
    alignment: int = 1  # a rank's part of an MLP's width is a multiple of this, as quantized matrices need
    context_parallel_size: int = 1

    def split(self, length: int, what: str) -> Split:
        if length % self.size:
            raise IndivisibleError(f"does not divide {what}")
        return self.split_padded(length)

    def split_padded(self, length: int) -> Split:
        """Every rank gets as many indices, so the last ranks' may reach past the end."""
        count = cdiv(length, self.size)
        return Split(length, range(self.rank * count, (self.rank + 1) * count))

    def split_width(self, width: int, whose: str) -> Split:
        """For an MLP's hidden units. Aligning them leaves the last ranks fewer, and zeros, which add nothing."""
        count = cdiv(len(self.split(width, f"{whose} width of {width}").own), self.alignment) * self.alignment
        return Split(width, range(self.rank * count, (self.rank + 1) * count))

    def split_kv_heads(self, count: int) -> Split:
        """If the ranks outnumber the heads, several have the same one."""
        if count % self.size and self.size % count:
            raise IndivisibleError(f"is neither a divisor nor a multiple of the {count} KV heads")
        first = self.rank * count // self.size
        return Split(count, range(first, first + max(1, count // self.size)))

    def split_blocks(self, num_kv_heads: int) -> BlockSplit:
        """The blocks whose keys and values it keeps. Only neighbours that have the same KV head split them."""
        stride = math.gcd(self.context_parallel_size, max(1, self.size // num_kv_heads))
        return BlockSplit(stride, self.rank % stride)

    def split_index_blocks(self) -> BlockSplit:
        """The blocks whose index keys it keeps. Every KV head has the same ones, so all ranks split them."""
        return BlockSplit(self.size, self.rank) if self.context_parallel_size > 1 else ALL_BLOCKS


WHOLE = Shard()
