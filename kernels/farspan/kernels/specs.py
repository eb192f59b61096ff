"""Plain descriptions of what an op computes and of the data it runs on, the same for every back end."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

PAGE_SIZE = 128
"""Tokens in a cache page, which is also one MSA block."""

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

NO_PAGE = -1
"""A block table's entry for a block that has no page."""

NO_EXPERT = -1
"""An expert id that `moe` skips, as when the expert is on another device."""


class UnsupportedError(ValueError):
    """A device or a model geometry that a back end cannot run. The message names it."""


def cdiv(count: int, size: int) -> int:
    return (count + size - 1) // size


def checked_cache_dtype(dtype: torch.dtype, cache_dtype: torch.dtype | None) -> torch.dtype:
    if cache_dtype not in (None, dtype, FP8):
        raise UnsupportedError(f"the KV cache of a {dtype} model must be {dtype} or {FP8}, not {cache_dtype}")
    return cache_dtype or dtype


@dataclass(frozen=True, slots=True)
class Activation:
    """The gate of an MLP: `g * sigmoid(alpha * g + cubic * g**3) * (u + up_offset)`. The defaults give SwiGLU.

    `g` is the gate projection capped at `limit`, and `u` the up projection clamped to [-limit, limit].
    """

    alpha: float = 1.0
    limit: float = float("inf")
    up_offset: float = 0.0
    cubic: float = 0.0


GELU_TANH = Activation(alpha=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
"""GELU's tanh approximation, since (1 + tanh(x)) / 2 is sigmoid(2x)."""


@dataclass(frozen=True, slots=True)
class Routing:
    """How router logits become experts and weights.

    The `top_k` experts with the highest score plus bias are chosen, ties going to the lowest id. Their weights are
    the scores without bias, divided by their sum if `normalize`, times `scale`. Every token also takes the
    `num_shared` experts that are stored after the routed ones, with weight 1.

    With `num_groups`, neighbouring experts form that many equal groups, ranked by the sum of their two highest scores
    plus bias, ties going to the lowest. Experts are chosen only from the best `top_groups`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    num_shared: int = 0
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, slots=True)
class IndexerSpec:
    """MSA's indexer: one query head for each KV head, and one key head that they share."""

    head_dim: int
    top_k: int  # blocks that a query attends to, the forced ones included
    local_blocks: int = 1  # forced: the query's own block and those just before it
    initial_blocks: int = 0  # forced: the sequence's first blocks
    num_heads: int | None = None  # index query heads, if not the layer's KV heads: a rank may score those of all ranks


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """One layer's attention geometry. With an `indexer` the layer is sparse, and has none of the settings after it."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int  # leading channels that rotate; channel i pairs with i + rotary_dim / 2
    scale: float
    indexer: IndexerSpec | None = None
    window: int | None = None  # a query sees itself and the `window - 1` tokens before it
    value_head_dim: int | None = None  # if it is less than `head_dim`
    values_from_keys: bool = False  # there is no v projection: a value is its key before the norm and rotation

    @property
    def value_dim(self) -> int:
        return self.value_head_dim or self.head_dim

    @property
    def group_size(self) -> int:
        """Query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def index_heads(self) -> int:
        """Index query heads, in a sparse layer."""
        return (self.indexer and self.indexer.num_heads) or self.num_kv_heads

    @property
    def projection_widths(self) -> tuple[int, ...]:
        """Column counts of the fused projection: q, k and v, then index q and index k in a sparse layer."""
        value_width = 0 if self.values_from_keys else self.num_kv_heads * self.value_dim
        widths = (self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim, value_width)
        if self.indexer is None:
            return widths
        return (*widths, self.index_heads * self.indexer.head_dim, self.indexer.head_dim)

    @property
    def cached_values_per_token(self) -> int:
        return self.num_kv_heads * (self.head_dim + self.value_dim) + (self.indexer.head_dim if self.indexer else 0)


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """Float32 RMSNorm weights applied to each head before it rotates. A sparse layer has the first four."""

    eps: float
    query: Tensor  # [head_dim]
    key: Tensor  # [head_dim]
    index_query: Tensor | None = None  # [indexer.head_dim]
    index_key: Tensor | None = None  # [indexer.head_dim]
    value: Tensor | None = None  # [value_dim]


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's pages. The first dimension is the page; the layout inside one belongs to the back end.

    Slots that a sequence has not written may hold anything, NaN included, and never affect a result.
    """

    keys: Tensor
    values: Tensor
    index_keys: Tensor | None = None


@dataclass(frozen=True, slots=True)
class TokenPlacement:
    """Each token's cache slot and rotary angles."""

    slots: Tensor  # [tokens] int64: page * PAGE_SIZE + offset, or -1 for a token that is not cached here
    cos_sin: Tensor  # [tokens, rotary_dim] float32: the cosines of the token's angles, then the sines
    index_slots: Tensor | None = None  # like `slots`, for index keys, if theirs differ

    @property
    def slots_of_index_keys(self) -> Tensor:
        return self.slots if self.index_slots is None else self.index_slots


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """The sequences of a step. A sequence's queries are its last tokens, and it may have none.

    The two maxima are upper bounds that size grids and workspaces without reading the device. Results do not depend
    on them.

    Under context parallelism a rank has only every `stride`th block: entry j of a table is the page of block
    `j * stride + offset`, and `seq_lens` are still those of whole sequences. Entries for blocks past a sequence's end
    are never read. Only `partial_attention` and `block_candidates` take such a batch.
    """

    query_starts: Tensor  # [sequences + 1] int32, from 0 to the number of query rows
    seq_lens: Tensor  # [sequences] int32, this step's tokens included; at least the number of queries
    block_tables: Tensor  # [sequences, width] int32 page ids, with any row stride
    max_query_len: int
    max_seq_len: int
    stride: int = 1
    offset: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.offset < self.stride:
            raise ValueError(f"a batch's offset must be from 0 to below its stride {self.stride}, got {self.offset}")

    def check_window(self, window: int | None) -> None:
        if window and self.stride > 1:
            raise UnsupportedError("the blocks of a layer with a sliding window cannot be divided among ranks")

    def own_blocks(self, length: int) -> int:
        """The entries that a table has for a sequence of `length` tokens."""
        return cdiv(cdiv(length, PAGE_SIZE) - self.offset, self.stride)
