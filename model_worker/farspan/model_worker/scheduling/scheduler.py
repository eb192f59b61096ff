"""Continuous batching over a paged cache."""

import time
from bisect import bisect_left, insort
from dataclasses import replace
from itertools import count

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import BlockPool, blocks_for
from farspan.kv_store.tiers.stats import TierStats
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.sequence import Chunk, Sequence

_MAX_OVERTAKEN = 16  # waiting sequences that a step looks past for one that fits
_PAUSE_S = 0.0005


class BlocksLost(Exception):
    """A step needed the contents of these pages, which are gone. It has drawn nothing, and must be retracted."""

    def __init__(self, pages: set[int]) -> None:
        self.pages = pages


class Scheduler:
    """`plan` a step, run it, then `commit` each chunk. The next step may be planned before this one is committed.

    Age decides who keeps pages: the youngest sequence is preempted first, and computes its tokens again later from
    whatever is still cached. The oldest therefore always finishes, given that each fits the pool alone.
    """

    def __init__(self, pool: BlockPool, budget: StepBudget, max_num_seqs: int, prefix_caching: bool = True) -> None:
        self.pool = pool
        self.running: list[Sequence] = []  # oldest first
        self.waiting: list[Sequence] = []  # oldest first
        self.num_preemptions = 0
        self.budget = budget
        self._prefix_caching = prefix_caching
        self._free_rows = list(reversed(range(min(max_num_seqs, budget.max_tokens))))
        self._arrivals = count()

    @property
    def is_busy(self) -> bool:
        """Whether it has work of its own, which calls to `plan` carry on."""
        return False

    def wait(self) -> None:
        """Pause briefly for that work, or for a stream that is held, when there is nothing to compute."""
        time.sleep(_PAUSE_S)

    def tier_stats(self) -> TierStats | None:
        return None

    def add(self, sequence: Sequence) -> None:
        assert len(sequence.token_ids) < sequence.max_len and blocks_for(sequence.max_len) <= self.pool.num_pages
        sequence.arrival = next(self._arrivals)
        if self._prefix_caching:
            sequence.extend_hashes()
        else:
            sequence.block_hashes = []
        self.waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """Drop a finished or cancelled sequence. Its chunks in a step that is under way must not be committed."""
        if sequence.row < 0:
            del self.waiting[bisect_left(self.waiting, sequence.arrival, key=_arrival)]
        else:
            self._stop_running(sequence)

    def plan(self) -> list[Chunk]:
        self._admit()
        streams: list[Sequence] = []
        prefills: list[Sequence] = []
        publishers: list[Sequence] = []  # those with known blocks that the pool does not have yet
        for sequence in self.running:
            if sequence.num_uncomputed > 1:
                self._take_cached_blocks(sequence)
                if any(_is_computing_for(elder, sequence) for elder in publishers):
                    continue
                if self._may_prefill(sequence):
                    prefills.append(sequence)
            elif sequence.num_tokens < sequence.max_len and not (sequence.is_held and sequence.is_held()):
                streams.append(sequence)
            if sequence.num_published < len(sequence.block_hashes):
                publishers.append(sequence)
        grants = dict.fromkeys(streams, 1) | self.budget.share(prefills, len(streams))
        chunks = []
        for sequence in [sequence for sequence in self.running if sequence in grants]:
            end = self._chunk_end(sequence, grants[sequence])
            if self._allocate(sequence, blocks_for(end)):
                chunks.append(_advance(sequence, end))
        return chunks

    def record(self, chunks: list[Chunk], duration_s: float) -> None:
        """Learn from the time that a step took."""
        self.budget.record(chunks, duration_s)

    def retract(self, chunks: list[Chunk], lost_pages: set[int]) -> list[Sequence]:
        """Undo the last `plan`, and preempt whoever holds a lost page. Returns the sequences that cannot go on."""
        for chunk in chunks:
            sequence, num_kept = chunk.sequence, blocks_for(chunk.start)
            self.pool.release(sequence.pages[num_kept:])
            del sequence.pages[num_kept:]
            sequence.num_computed, sequence.num_pages_planned = chunk.start, 0
            sequence.num_pending -= chunk.samples
        for sequence in [sequence for sequence in self.running if not lost_pages.isdisjoint(sequence.pages)]:
            self._preempt(sequence)
        return []

    def commit(self, chunk: Chunk, token_id: int | None) -> None:
        """Record that a chunk has run, and the token that it sampled, if any."""
        sequence = chunk.sequence
        # If it was preempted after this chunk was planned, its pages are gone, but the token still stands.
        num_whole_blocks = min(chunk.end, sequence.num_computed) // BLOCK_SIZE
        if token_id is not None:
            sequence.token_ids.append(token_id)
            sequence.num_pending -= 1
        self._publish(sequence, num_whole_blocks)

    def make_room(self, chunk: Chunk, num_drafts: int) -> tuple[Chunk, int]:
        """The chunk with pages for drafted tokens after it, and how many fit. Nobody is preempted for a draft."""
        sequence = chunk.sequence
        end = min(chunk.end + num_drafts, sequence.max_len - 1)
        while len(sequence.pages) < blocks_for(end) and self.pool.num_free:
            sequence.pages.append(self.pool.allocate())
        if len(sequence.pages) > sequence.num_pages_planned:
            sequence.num_pages_planned = len(sequence.pages)
            chunk = replace(chunk, pages=sequence.pages[chunk.first_block :])
        return chunk, min(end, len(sequence.pages) * BLOCK_SIZE) - chunk.end

    def commit_after_draft(self, sequence: Sequence, token_id: int) -> None:
        """Record that the last token had been drafted, and so is computed, and that `token_id` follows it."""
        sequence.token_ids.append(token_id)
        sequence.num_computed += 1
        self._publish(sequence, sequence.num_computed // BLOCK_SIZE)

    def _may_prefill(self, sequence: Sequence) -> bool:
        return True

    def _chunk_end(self, sequence: Sequence, num_granted: int) -> int:
        return sequence.num_computed + num_granted

    def _publish(self, sequence: Sequence, num_whole_blocks: int) -> None:
        if self._prefix_caching:
            sequence.extend_hashes()
            while sequence.num_published < num_whole_blocks:
                block = sequence.num_published
                self.pool.publish(sequence.pages[block], sequence.block_hashes[block])
                sequence.num_published += 1

    def _admit(self) -> None:
        """Start the waiting sequences whose known tokens fit beside those of the running ones."""
        if not self.waiting or not self._free_rows:
            return
        num_spare = self.pool.num_free - sum(sequence.num_missing_pages for sequence in self.running)
        place = 0
        while self._free_rows and place < min(len(self.waiting), _MAX_OVERTAKEN):
            sequence = self.waiting[place]
            num_needed = sequence.num_missing_pages - self._num_held_blocks(sequence)
            if num_needed <= num_spare:
                num_spare -= num_needed
                sequence.row = self._free_rows.pop()
                insort(self.running, self.waiting.pop(place), key=_arrival)
                self._take_cached_blocks(sequence)
            elif self.running and self.running[0].arrival < sequence.arrival:
                place += 1
            else:
                break  # Once it has outlived its elders, nobody overtakes it.

    def _num_held_blocks(self, sequence: Sequence) -> int:
        """The length of the prefix that running sequences hold. They hold no block without its predecessors."""
        blocks = range(sequence.num_reusable_blocks)
        return bisect_left(blocks, True, key=lambda block: not self.pool.is_held(sequence.block_hashes[block]))

    def _take_cached_blocks(self, sequence: Sequence) -> None:
        """Skip ahead over cached blocks. Tried at every step, since another sequence may just have computed them."""
        if sequence.num_computed != sequence.num_published * BLOCK_SIZE:
            return
        for block in range(sequence.num_published, sequence.num_reusable_blocks):
            page = self.pool.acquire(sequence.block_hashes[block])
            if page is None:
                return
            sequence.pages.append(page)
            sequence.skip_block()

    def _allocate(self, sequence: Sequence, num_pages: int) -> bool:
        """Grow the block table, preempting as needed. False if the sequence itself has had to give way."""
        while sequence.row >= 0 and len(sequence.pages) < num_pages:
            if self.pool.num_free:
                sequence.pages.append(self.pool.allocate())
            else:
                self._preempt(self.running[-1])
        return sequence.row >= 0

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        sequence.num_preemptions += 1
        self.num_preemptions += 1
        insort(self.waiting, sequence, key=_arrival)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        self.pool.release(sequence.pages)
        sequence.row, sequence.pages = -1, []
        sequence.num_computed = sequence.num_published = sequence.num_pages_planned = 0


def _arrival(sequence: Sequence) -> int:
    return sequence.arrival


def _is_computing_for(elder: Sequence, sequence: Sequence) -> bool:
    """Whether `elder` is going to publish the very block that `sequence` needs next."""
    block, offset = divmod(sequence.num_computed, BLOCK_SIZE)
    return (
        offset == 0
        and block < sequence.num_reusable_blocks
        and elder.num_published <= block < len(elder.block_hashes)
        and elder.block_hashes[block] == sequence.block_hashes[block]
    )


def _advance(sequence: Sequence, end: int) -> Chunk:
    start, samples = sequence.num_computed, end == sequence.num_tokens
    first_block = min(sequence.num_pages_planned, start // BLOCK_SIZE)
    encoder_cost = sequence.encoder_cost(end - start)
    sequence.num_computed = end
    sequence.num_pending += samples
    sequence.num_pages_planned = len(sequence.pages)
    return Chunk(sequence, sequence.row, start, end, samples, sequence.pages[first_block:], first_block, encoder_cost)
