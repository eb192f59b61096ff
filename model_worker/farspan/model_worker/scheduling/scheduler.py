"""Continuous batching with chunked prefill."""

from bisect import insort
from collections import abc
from itertools import count

from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.kv_cache_manager import KVCacheManager
from farspan.model_worker.scheduling.sequence import Chunk, Sequence
from farspan.model_worker.scheduling.waiting import WaitingQueue, order_of

# A prefill may grow by this many times a newcomer's pages before the newcomer is done. It can lend it the rest.
_GROWTH_MARGIN = 4


class Scheduler:
    """Decides which tokens each step computes.

    `plan` a step, run it, then `commit` each chunk. The next step may be planned before this one is committed.

    Sequences are ordered by priority, then by age. When pages run out the last is preempted, and computes its tokens
    again later from whatever is still cached. The first therefore always finishes, given that each fits the pool alone.
    """

    def __init__(
        self, cache: KVCacheManager, budget: StepBudget, max_num_seqs: int, num_lookahead_tokens: int = 0
    ) -> None:
        self.cache, self.connector, self.budget = cache, cache.connector, budget
        self.max_num_seqs = min(max_num_seqs, budget.max_tokens)
        self.running: list[Sequence] = []  # in order
        self.waiting = WaitingQueue()
        self.num_preemptions = 0
        self._num_lookahead_tokens = num_lookahead_tokens
        self._free_rows = list(reversed(range(self.max_num_seqs)))
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        assert len(sequence.token_ids) < sequence.max_len
        sequence.arrival = next(self._arrivals)
        self.cache.register(sequence)
        self.waiting.add(sequence)

    def end(self, sequence: Sequence) -> None:
        """Drop a finished or cancelled sequence. Its chunks in a step that is under way must not be committed."""
        if sequence.row < 0:
            self.waiting.remove(sequence)
        else:
            self._stop_running(sequence)
        self.connector.on_finish(sequence)

    def plan(self) -> list[Chunk]:
        self.connector.before_step()
        self._admit()
        decodes, prefills = self._ready_sequences()
        granted = dict.fromkeys(decodes, 1) | self.budget.allocate_tokens(prefills, len(decodes))
        ends = {}
        for sequence in [sequence for sequence in self.running if sequence in granted]:
            if sequence.row < 0:  # an earlier one has just preempted it
                continue
            end = self.connector.chunk_end(sequence, sequence.num_computed + granted[sequence])
            if self._allocate(sequence, end):
                ends[sequence] = end
        lookaheads = self._allocate_lookahead(ends)
        return [sequence.next_chunk(end, lookaheads.get(sequence, 0)) for sequence, end in ends.items()]

    def commit(self, chunk: Chunk, token_ids: abc.Sequence[int]) -> None:
        """Record that a chunk has run, and what it sampled. All but the last of those were drafts, and are computed."""
        sequence, num_accepted = chunk.sequence, max(0, len(token_ids) - 1)
        # If it was preempted after this chunk was planned, its pages are gone, but the token still stands.
        num_in_cache = min(chunk.end, sequence.num_computed) + num_accepted
        sequence.token_ids.extend(token_ids)
        sequence.num_pending -= chunk.samples
        sequence.num_computed += num_accepted
        self.cache.cache_full_blocks(sequence, num_in_cache)

    def record_step_time(self, chunks: list[Chunk], duration_s: float) -> None:
        self.budget.record(chunks, self.connector.after_step(duration_s))

    def retract(self, chunks: list[Chunk], lost_pages: set[int]) -> list[Sequence]:
        """Undo the last `plan`, and preempt whoever holds a lost page. Returns the sequences that cannot go on."""
        failed = self.connector.on_load_error(self.running[0], lost_pages)
        for chunk in chunks:
            self.cache.truncate(chunk.sequence, chunk.start)
            chunk.sequence.retract(chunk)
        for sequence in [sequence for sequence in self.running if not lost_pages.isdisjoint(sequence.pages)]:
            self._preempt(sequence)
        return failed

    def preempt_for(self, sequence: Sequence) -> bool:
        """Preempt the last running sequence, unless it is this one. For a connector that needs pages before a step."""
        if has_victim := self.running[-1] is not sequence:
            self._preempt(self.running[-1])
        return has_victim

    def _admit(self) -> None:
        while self.waiting and self._must_start(self.waiting.first):
            if not self._free_rows:
                self._preempt(self.running[-1])
            self._start(self.waiting.first)
        while self.waiting and self._free_rows and self._start_those_that_fit():
            pass

    def _must_start(self, sequence: Sequence) -> bool:
        """Whether it starts even if it does not fit yet, and takes others' pages as it needs them."""
        if not self.running:
            return True
        if sequence.priority < self.running[-1].priority:
            kept = [*(it for it in self.running if it.order < sequence.order), sequence]
            num_needed = sum(self.cache.pool.pages_to_reserve(blocks_for(it.num_tokens)) for it in kept)
            return num_needed <= self.cache.pool.num_pages and self.cache.has_room_for(kept)
        return bool(self._free_rows) and sequence.order < self.running[0].order  # or it could starve

    def _start_those_that_fit(self) -> bool:
        missing = [count for count in map(self.cache.num_missing_pages, self.running) if count > 0]
        num_waiting = len(self.waiting)
        for sequence in self.waiting.candidates():
            if self._free_rows and self._fits(sequence, missing):
                self._start(sequence)
                missing.append(self.cache.num_missing_pages(sequence))
        return len(self.waiting) < num_waiting

    def _fits(self, sequence: Sequence, missing: list[int]) -> bool:
        """Whether its known tokens fit, given the pages that each running sequence has yet to take."""
        reserve = self.cache.pool.pages_to_reserve
        num_needed = reserve(self.cache.num_missing_pages(sequence) - self.cache.num_shared_pages(sequence))
        num_reserved = sum(min(reserve(count), _GROWTH_MARGIN * num_needed) for count in missing)
        return num_needed + num_reserved <= self.cache.pool.num_free and self.cache.has_room_for(
            [*self.running, sequence]
        )

    def _start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        sequence.row = self._free_rows.pop()
        insort(self.running, sequence, key=order_of)
        self.cache.take_cached_blocks(sequence)

    def _ready_sequences(self) -> tuple[list[Sequence], list[Sequence]]:
        """The decodes and the prefills that can advance. A prefill waits for a block that an older one is computing."""
        decodes, prefills, computing = [], [], list[Sequence]()
        for sequence in self.running:
            if sequence.num_uncomputed > 1:
                self.cache.take_cached_blocks(sequence)
                if any(self._waits_for(older, sequence) for older in computing):
                    continue
                if self.connector.may_prefill(sequence, len(self.running)) and self._has_media(sequence):
                    prefills.append(sequence)
            elif sequence.num_tokens < sequence.max_len and sequence.can_sample() and self._has_media(sequence):
                decodes.append(sequence)
            if sequence.num_cached_blocks < len(sequence.block_hashes):
                computing.append(sequence)
        return decodes, prefills

    def _waits_for(self, older: Sequence, sequence: Sequence) -> bool:
        return self.cache.is_computing_for(older, sequence) and self.connector.is_worth_waiting_for(older, sequence)

    def _has_media(self, sequence: Sequence) -> bool:
        start = sequence.num_computed
        return start >= sequence.num_prompt_tokens or sequence.media.is_ready(start, start + self.budget.max_tokens)

    def _allocate(self, sequence: Sequence, num_tokens: int) -> bool:
        """Grow the block table, preempting as needed. False if the sequence itself has been preempted."""
        while sequence.row >= 0 and self.cache.allocate(sequence, num_tokens) < num_tokens:
            self._preempt(self.running[-1])
        return sequence.row >= 0

    def _allocate_lookahead(self, ends: dict[Sequence, int]) -> dict[Sequence, int]:
        """Slots for draft tokens after each decode, from what the step has to spare. Nobody is preempted for them."""
        decodes = [it for it in ends if it.num_prompt_tokens <= it.num_computed == it.num_tokens - 1]
        num_spare = self.budget.max_tokens - sum(end - it.num_computed for it, end in ends.items())
        each = min(self._num_lookahead_tokens, num_spare // max(1, len(decodes)))
        allocate = self.cache.allocate_lookahead
        return {it: allocate(it, ends[it], min(each, it.max_len - 1 - ends[it])) for it in decodes if each}

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        sequence.num_preemptions += 1
        self.num_preemptions += 1
        self.waiting.add(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self.cache.free(sequence)
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = -1
