"""A request as the scheduler sees it, and the pieces of work that it is cut into."""

import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from farspan.kv_store.block_hash import BLOCK_SIZE, MediaSpan, hash_blocks

Order = tuple[int, float, int]
"""A sequence's place in line, lowest first."""


class Media:
    """The images and videos of a sequence's prompt. This base class has none."""

    def is_ready(self, start: int, end: int) -> bool:
        """False while pixels that these tokens need are on their way, which this may start."""
        return True

    def encoder_costs(self, start: int, end: int) -> Iterable[tuple[int, float]]:
        """For each item that these tokens need and that is not yet encoded: its first position, and its cost."""
        return ()

    def embeddings(self, start: int, end: int) -> list[tuple[int, Any]]:
        """For each run of placeholders among these tokens: its first position, and its rows of the tower's output."""
        return []


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Sequence:
    """A request's tokens and pages. It has no phases: steps compute whichever known tokens are not yet computed."""

    token_ids: "array[int]"  # the prompt, then the output
    num_prompt_tokens: int
    max_len: int  # of `token_ids`
    root_hash: bytes
    block_hashes: list[bytes]  # of the leading full blocks of `token_ids`
    media: Media = field(default_factory=Media)
    media_spans: list[MediaSpan] = field(default_factory=list)  # those that the hashes do not cover yet
    can_sample: Callable[[], bool] = lambda: True  # while it is false, the sequence gets no decode step
    unscored: range = range(0)  # positions whose logits are wanted for prompt logprobs, and not yet planned
    num_top_logprobs: int = 0  # for each of those

    priority: int = 0  # lower goes first
    queued_at: float = field(default_factory=time.monotonic)  # when its request first came to any worker

    arrival: int = 0  # a serial number
    row: int = -1  # while running, its place in the device's tables
    pages: list[int] = field(default_factory=list)
    bounded_pages: list[int] = field(default_factory=list)  # of a hybrid model: an entry for each of `pages`
    num_released_blocks: int = 0  # leading blocks that have no bounded page any more
    resume_points: set[int] = field(default_factory=set)  # block counts after which its bounded pages are cached
    num_pages_planned: int = 0  # leading pages that chunks have announced
    num_cached_blocks: int = 0  # leading pages that are in the prefix cache
    num_computed: int = 0  # tokens that are in the cache, or will be once the planned steps have run
    num_pending: int = 0  # tokens that planned steps will sample
    num_cached_tokens: int = 0  # prompt tokens that the cache supplied before any preemption
    num_matched_tokens: int = 0  # of a hybrid model: those that it would have supplied, given a resume point there
    num_preemptions: int = 0

    @property
    def order(self) -> Order:
        return self.priority, self.queued_at, self.arrival

    @property
    def num_tokens(self) -> int:
        """Tokens that are known, at least to the device."""
        return len(self.token_ids) + self.num_pending

    @property
    def num_uncomputed(self) -> int:
        return self.num_tokens - self.num_computed

    @property
    def num_reusable_blocks(self) -> int:
        """Blocks that may come from the cache. A token whose logits are needed is always computed."""
        return min(
            len(self.block_hashes), (self.unscored.start if self.unscored else self.num_tokens - 1) // BLOCK_SIZE
        )

    def encoder_cost(self, count: int) -> float:
        """The tower's work for the next `count` tokens."""
        return sum(cost for _, cost in self.media.encoder_costs(self.num_computed, self.num_computed + count))

    def next_chunk(self, end: int, num_lookahead_tokens: int = 0) -> "Chunk":
        """Plan to compute the tokens up to `end`, for which it has pages."""
        start, samples = self.num_computed, end == self.num_tokens
        first_block = min(self.num_pages_planned, start // BLOCK_SIZE)
        pages, encoder_cost = self.pages[first_block:], self.encoder_cost(end - start)
        self.num_computed, self.num_pages_planned = end, len(self.pages)
        self.num_pending += samples
        scored = self.unscored[: max(0, end - self.unscored.start)]
        self.unscored = self.unscored[len(scored) :]
        bounded = self.bounded_pages[first_block:]
        return Chunk(
            self, self.row, start, end, samples, pages, first_block, encoder_cost, num_lookahead_tokens, scored, bounded
        )

    def retract(self, chunk: "Chunk") -> None:
        """Undo `next_chunk`, but for the pages."""
        self.num_pending -= chunk.samples
        if chunk.scored:
            self.unscored = range(chunk.scored.start, self.num_prompt_tokens - 1)

    def skip_block(self) -> None:
        """Move past the next block, which a cache has supplied."""
        if self.num_preemptions == 0:
            self.num_cached_tokens += max(0, min(BLOCK_SIZE, self.num_prompt_tokens - self.num_computed))
        self.num_cached_blocks += 1
        self.num_computed += BLOCK_SIZE

    def note_match(self, num_blocks: int) -> None:
        """An earlier request had these leading blocks too, so a later one may part from it here as well."""
        self.resume_points.add(num_blocks)
        if self.num_preemptions == 0:
            self.num_matched_tokens = max(self.num_matched_tokens, min(num_blocks * BLOCK_SIZE, self.num_prompt_tokens))

    def extend_hashes(self) -> None:
        """Carry the chain over every full block."""
        start = len(self.block_hashes) * BLOCK_SIZE
        if len(self.token_ids) - start >= BLOCK_SIZE:
            parent = self.block_hashes[-1] if self.block_hashes else self.root_hash
            self.media_spans = [span for span in self.media_spans if span.start + span.length > start]
            spans = [replace(span, start=span.start - start) for span in self.media_spans]
            self.block_hashes += hash_blocks(parent, self.token_ids[start:], spans)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence that a step computes."""

    sequence: Sequence
    row: int
    start: int
    end: int
    samples: bool  # whether the chunk reaches the last known token, so that the step samples the next
    pages: list[int]  # the part of the block table that the chunk writes to or that is new to the row
    first_block: int  # where `pages` begins in the block table
    encoder_cost: float = 0.0
    num_lookahead_tokens: int = 0  # slots after `end`, for draft tokens
    scored: range = range(0)  # positions whose logits give the logprobs of the prompt's next tokens
    bounded_pages: list[int] = field(default_factory=list)  # of a hybrid model: the same part of its second table
