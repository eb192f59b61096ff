"""The KV connector of a worker that exchanges blocks with its peers."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from farspan.kv_store.block_hash import BLOCK_SIZE, MediaSpan
from farspan.kv_store.block_pool import BlockPool, blocks_for
from farspan.kv_store.tiers.stats import TierStats, TransferStats
from farspan.model_worker.scheduling.connector import KVConnector
from farspan.model_worker.scheduling.hybrid_cache_manager import HybridKVCacheManager
from farspan.model_worker.scheduling.leases import Leases, num_handed_blocks
from farspan.model_worker.scheduling.lower_tiers import CacheGroup, TransferRate
from farspan.model_worker.scheduling.peers import KVSource, Reader, Transport
from farspan.model_worker.scheduling.pull import Pull
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.scheduling.sender import Sender
from farspan.model_worker.scheduling.sequence import Sequence

_READ_POLL_S = 0.002
_IDLE_POLL_S = 0.1  # only deadlines need it: every message wakes the engine


@dataclass(slots=True)
class _Sourced:
    """A sequence that has a peer."""

    source: KVSource
    media_spans: list[MediaSpan]  # all of the prompt's
    num_foreign_blocks: int  # leading blocks whose hashes stand for the peer's rounding
    has_pulled: bool = False  # since it was last scheduled


class PeerConnector(KVConnector):
    """Takes the place of a scheduler's connector, whose tiers are still tried first.

    Other threads use only `post`, `wake` and the transport's `check_peer`.
    """

    def __init__(self, scheduler: Scheduler, transport: Transport, timeout_s: float) -> None:
        self.transport, self.timeout_s, self.below = transport, timeout_s, scheduler.connector
        self._scheduler, self._stats = scheduler, TransferStats()
        self.leases = Leases(timeout_s, self._stats)
        cache = scheduler.cache
        self._pools: dict[CacheGroup, BlockPool] = {"full": cache.pool}
        self._spec = None
        if isinstance(cache, HybridKVCacheManager):
            self._pools["bounded"], self._spec = cache.bounded_pool, cache.spec
        self._sourced: dict[Sequence, _Sourced] = {}
        self._pulls: dict[Sequence, Pull] = {}
        self._senders: list[Sender] = []
        self._rate = TransferRate()
        self._posted: deque[Callable[[], object]] = deque()
        self._woken = threading.Event()
        self._waits_for_tiers = False
        scheduler.connector = cache.connector = self

    def post(self, call: Callable[[], object]) -> None:
        """Have the engine's thread make a call before its next step."""
        self._posted.append(call)

    def add_reader(self, reader: Reader) -> None:
        self._senders.append(
            Sender(reader, self._pools, self._spec, self.transport, self.leases, self._stats, self.timeout_s)
        )

    def add_source(self, sequence: Sequence, source: KVSource) -> None:
        """Called before the sequence joins the scheduler."""
        foreign = source.foreign.hashes if source.foreign else []
        self._sourced[sequence] = _Sourced(source, sequence.media_spans, len(foreign))
        if foreign:
            sequence.block_hashes = list(foreign)

    def count_failed_pull(self) -> None:
        """For a peer that could not be used at all."""
        self._stats.num_pulls += 1
        self._stats.num_failed_pulls += 1

    @property
    def is_busy(self) -> bool:
        return bool(self._posted or self._senders) or self.below.is_busy

    def wait(self) -> None:
        leased, running = self.leases.by_sequence, self._scheduler.running
        if (
            self._waits_for_tiers
            or self.below.is_busy
            or any(it.num_uncomputed <= 1 and it not in leased for it in running)
        ):
            self.below.wait()
        else:
            self._woken.wait(_READ_POLL_S if any(pull.is_reading for pull in self._pulls.values()) else _IDLE_POLL_S)
            self._woken.clear()

    def wake(self) -> None:
        self._woken.set()

    def stats(self) -> TierStats | None:
        return self.below.stats()

    def transfer_stats(self) -> TransferStats:
        return replace(self._stats, num_leases=len(self.leases.by_id))

    def before_step(self) -> None:
        self.below.before_step()
        self._waits_for_tiers = False
        while self._posted:
            self._posted.popleft()()
        if self._senders:
            self._senders = [sender for sender in self._senders if sender.advance(self.below.is_busy)]
            self.leases.being_read = {sender.reader.lease_id for sender in self._senders}
        for sequence, pull in list(self._pulls.items()):
            if sequence in self._pulls and not pull.advance():  # an earlier one may have preempted it
                self._close_pull(sequence)
                self.below.before_free(sequence)  # so that it looks again, from here

    def after_step(self, duration_s: float) -> float:
        return self.below.after_step(duration_s)

    def may_prefill(self, sequence: Sequence, num_running: int) -> bool:
        lease = self.leases.by_sequence.get(sequence)
        if sequence in self._pulls or (lease and sequence.num_computed >= lease.num_blocks * BLOCK_SIZE):
            return False
        if not self.below.may_prefill(sequence, num_running):
            self._waits_for_tiers = True
            return False
        if (sourced := self._sourced.get(sequence)) is None:
            return True
        if not sourced.has_pulled:
            sourced.has_pulled = True
            if self._start_pull(sequence, sourced.source):
                return False
        sourced.source.release()
        if sequence.num_cached_blocks < sourced.num_foreign_blocks:
            self._rehash(sequence, sourced)
            return False
        return True

    def is_worth_waiting_for(self, older: Sequence, sequence: Sequence) -> bool:
        """A pull may take long, so it must save more than a step. A hybrid model's brings only one resume point."""
        if older not in self._pulls:
            return True
        block = num_handed_blocks(older.num_prompt_tokens) - 1
        if self._spec is None:
            block = min(block, sequence.num_cached_blocks + blocks_for(self._scheduler.budget.max_tokens))
        return block < sequence.num_reusable_blocks and older.block_hashes[block] == sequence.block_hashes[block]

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        lease = self.leases.by_sequence.get(sequence)
        return self.below.chunk_end(sequence, min(end, lease.num_blocks * BLOCK_SIZE) if lease else end)

    def on_cached(self, sequence: Sequence, blocks: range) -> None:
        self.below.on_cached(sequence, blocks)
        if blocks:
            self.wake()

    def on_bounded_cached(self, sequence: Sequence, blocks: list[int]) -> None:
        self.below.on_bounded_cached(sequence, blocks)

    def before_free(self, sequence: Sequence) -> None:
        if sequence in self._pulls:
            self._close_pull(sequence)
        if sourced := self._sourced.get(sequence):
            sourced.has_pulled = False
        self.below.before_free(sequence)
        self.wake()

    def on_finish(self, sequence: Sequence) -> None:
        if sourced := self._sourced.pop(sequence, None):
            sourced.source.release()
        self.leases.remove(sequence)
        self.below.on_finish(sequence)
        self.wake()

    def on_load_error(self, oldest: Sequence, lost_pages: set[int]) -> list[Sequence]:
        failed = self.below.on_load_error(oldest, lost_pages)
        self.load_failure = self.below.load_failure
        return failed

    def _start_pull(self, sequence: Sequence, source: KVSource) -> bool:
        """Without a lease, only if that has lately been quicker than computing, and for no longer than that takes."""
        first, stop = sequence.num_cached_blocks, num_handed_blocks(sequence.num_prompt_tokens)
        if source.has_failed or not first < stop <= sequence.num_reusable_blocks:
            return False
        deadline = math.inf
        if not source.lease_id:
            budget, count = self._scheduler.budget, (stop - first) * BLOCK_SIZE
            cost, rate = budget.cost(first * BLOCK_SIZE, count) + sequence.encoder_cost(count), budget.cost_per_second
            if (stop - first) * self._rate.estimate() * rate > cost:
                return False
            deadline = time.monotonic() + max(cost / rate, self.timeout_s) if rate else deadline
        self._stats.num_pulls += 1
        self._pulls[sequence] = Pull(
            sequence, source, self._scheduler, self._pools, self.transport, self.below, deadline
        )
        return True

    def _close_pull(self, sequence: Sequence) -> None:
        (pull := self._pulls.pop(sequence)).close()
        result, stats = pull.result, self._stats
        pull.source.has_failed |= bool(result.error)
        if result.error or sequence.num_cached_blocks >= num_handed_blocks(sequence.num_prompt_tokens):
            pull.source.release()
        self._rate.record(result.seconds, result.num_blocks)
        stats.num_failed_pulls += bool(result.error)
        stats.num_pulled_blocks += result.num_blocks
        stats.pulled_bytes += result.num_bytes
        stats.pull_s += result.seconds

    def _rehash(self, sequence: Sequence, sourced: _Sourced) -> None:
        """The next block will be computed here, so the ordinary chain of hashes goes on from the last that it has."""
        sourced.num_foreign_blocks = sequence.num_cached_blocks
        del sequence.block_hashes[sequence.num_cached_blocks :]
        sequence.media_spans = sourced.media_spans
        sequence.extend_hashes()
        sourced.source.has_failed = True
        self.below.before_free(sequence)
        self.wake()
