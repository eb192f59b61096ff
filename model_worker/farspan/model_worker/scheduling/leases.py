"""Prefill-only requests, and the leases under which their blocks wait for a peer.

A lease is a sequence that stays in the scheduler once its blocks are computed. So its pages are accounted for, and are
preempted like any others. Peers read blocks from the prefix cache by their hashes, with or without one.
"""

import math
import time
from dataclasses import dataclass

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.tiers.stats import TransferStats
from farspan.model_worker.scheduling.sequence import Sequence

MAX_LEASE_ID_CHARS = 64
_NUM_ENDED_KEPT = 4096


def num_handed_blocks(num_prompt_tokens: int) -> int:
    """The blocks that a peer can supply. The prompt's last token is computed by the worker that samples after it."""
    return (num_prompt_tokens - 1) // BLOCK_SIZE


@dataclass(eq=False, slots=True)
class Lease:
    id: str
    sequence: Sequence
    num_blocks: int
    is_reported: bool = False  # whether its request has ended
    deadline: float = math.inf

    @property
    def is_computed(self) -> bool:
        return self.sequence.num_cached_blocks >= self.num_blocks


class Leases:
    """A lease ends when its peer releases it, or has stayed away for `timeout_s` after the prefill."""

    def __init__(self, timeout_s: float, stats: TransferStats) -> None:
        self.by_id: dict[str, Lease] = {}
        self.by_sequence: dict[Sequence, Lease] = {}
        self.being_read: set[str] = set()
        self._ended: dict[str, None] = {}  # oldest first; a release may overtake its request
        self._timeout_s, self._stats = timeout_s, stats

    def check_id(self, lease_id: str) -> None:
        if len(lease_id) > MAX_LEASE_ID_CHARS:
            raise ValueError(f"prefill_lease_id has more than {MAX_LEASE_ID_CHARS} characters")
        if lease_id in self.by_id:
            raise ValueError("prefill_lease_id belongs to a lease that is still open")

    def add(self, lease_id: str, sequence: Sequence) -> None:
        lease = Lease(lease_id, sequence, num_handed_blocks(sequence.num_prompt_tokens))
        self.by_id[lease_id] = self.by_sequence[sequence] = lease
        sequence.can_sample = lambda: False
        if lease.num_blocks:
            sequence.resume_points.add(lease.num_blocks)

    def has_ended(self, lease_id: str) -> bool:
        return lease_id in self._ended

    def end(self, lease_id: str) -> None:
        self._ended[lease_id] = None
        if len(self._ended) > _NUM_ENDED_KEPT:
            del self._ended[next(iter(self._ended))]

    def expire(self, lease_id: str) -> None:
        if lease_id in self.by_id and not self.has_ended(lease_id):
            self._stats.num_expired_leases += 1
            self.end(lease_id)

    def remove(self, sequence: Sequence) -> None:
        if lease := self.by_sequence.pop(sequence, None):
            del self.by_id[lease.id]
            self.end(lease.id)

    def poll(self) -> tuple[list[Sequence], list[Sequence]]:
        """The sequences whose requests end now, and those that are to leave the scheduler."""
        reported, ended, now = [], [], time.monotonic()
        for lease in self.by_id.values():
            if lease.id in self.being_read:
                lease.deadline = math.inf
            elif lease.is_reported:
                lease.deadline = min(lease.deadline, now + self._timeout_s)
            if now > lease.deadline:
                self.expire(lease.id)
            if has_ended := self.has_ended(lease.id):
                ended.append(lease.sequence)
            if not lease.is_reported and (has_ended or lease.is_computed):
                lease.is_reported = True
                reported.append(lease.sequence)
        return reported, ended
