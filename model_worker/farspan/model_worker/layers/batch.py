"""The inputs of one forward pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from farspan.kernels.specs import AttentionBatch, TokenPlacement

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class OutputRows:
    """The tokens whose hidden states are wanted. They are the last ones of their sequences."""

    rows: Tensor  # [outputs] int64, ascending
    attention: AttentionBatch  # the same sequences, with only those tokens as queries


@dataclass(frozen=True, slots=True)
class MediaRows:
    """The tokens whose embeddings come from the vision tower."""

    rows: Tensor  # [count] int64
    embeddings: Tensor  # [count, hidden] float32


@dataclass(frozen=True, slots=True)
class BoundedBatch:
    """A step as the layers with a sliding window or a recurrent state see it. They have pages of their own."""

    slots: Tensor  # [tokens] int64
    attention: AttentionBatch
    num_drafts: Tensor  # [sequences] int32: each one's last queries that are draft tokens


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """A step's tokens."""

    token_ids: Tensor  # [tokens] int64
    positions: Tensor  # [tokens] int64
    slots: Tensor  # [tokens] int64, as in `TokenPlacement`
    attention: AttentionBatch
    outputs: OutputRows | None = None  # None asks for every token
    media: MediaRows | None = None
    bounded: BoundedBatch | None = None  # None gives those layers the others' page numbers, and no drafts


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """What a layer's attention needs to know of the step.

    Only the last layer has `outputs`. Later tokens need nothing of it but its keys and values, so once those are cached
    it goes on with the outputs alone.
    """

    placement: TokenPlacement
    batch: AttentionBatch
    outputs: OutputRows | None = None
    num_drafts: Tensor | None = None  # for a bounded layer, as in `BoundedBatch`
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def output_batch(self) -> AttentionBatch:
        """The sequences, with the outputs as their queries."""
        return self.outputs.attention if self.outputs else self.batch

    def derive(self, compute: Callable[["AttentionMetadata", Key], Value], key: Key) -> Value:
        """`compute(self, key)`, computed once for all the layers that share this."""
        if (compute, key) not in self._derived:
            self._derived[compute, key] = compute(self, key)
        value: Value = self._derived[compute, key]
        return value

    def select_outputs(self, rows: Tensor) -> Tensor:
        return rows if self.outputs is None else rows.index_select(0, self.outputs.rows)
