"""Finds the request that crashes workers, among those that only shared a worker with it.

Each request counts the worker crashes since its last token. Replies are deterministic, so a request that causes one
also crashes its next worker before it has a new token. After two in a row a request is quarantined: a worker takes one
such request at a time, so that only the cause sees a third. Each has to wait out the worker's queue, so when many are
quarantined together, as when all workers die at once, they first run in a few groups.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from hashlib import sha256

import grpc
from cachetools import TTLCache

from farspan.rpc.errors import RequestError
from farspan.services.gateway.clients.base import unavailable
from farspan.services.gateway.requests.job import Job

QUARANTINE_CRASHES = 2
MAX_CRASHES = 8  # in all, for a request that yields a token before each crash
BAN_S = 60.0
_MAX_BANS = 1024
_NUM_GROUPS = 4


@dataclass(eq=False, slots=True)
class CrashRecord:
    num_consecutive_crashes: int = 0
    num_crashes: int = 0
    group_size: int = 1  # how many quarantined requests a worker may have while it has this one

    @property
    def may_crash_workers(self) -> bool:
        return self.num_consecutive_crashes >= QUARANTINE_CRASHES

    def add_crash(self, was_alone: bool) -> RequestError | None:
        """Count a crash, and return any error that ends the request. `was_alone`: no other awaited its first token."""
        self.num_consecutive_crashes += 1
        self.num_crashes += 1
        if self.num_consecutive_crashes > QUARANTINE_CRASHES + (not was_alone):
            return _crash_error(f"{self.num_consecutive_crashes} workers in a row died or hung on this request")
        if self.num_crashes >= MAX_CRASHES:
            return unavailable(f"{self.num_crashes} workers died or hung during the request")
        return None


class Quarantine:
    """Each worker's requests that may crash workers. A request leaves with its next token."""

    def __init__(self) -> None:
        self._by_worker: defaultdict[Hashable, dict[CrashRecord, None]] = defaultdict(dict)

    def form_groups(self, records: Sequence[CrashRecord]) -> None:
        """Set the group sizes. A request that the next crash would fail regardless runs alone."""
        group_size = max(1, sum(record.may_crash_workers for record in records) // _NUM_GROUPS)
        for record in records:
            record.group_size = group_size if record.num_consecutive_crashes <= QUARANTINE_CRASHES else 1

    def admits(self, worker: Hashable, record: CrashRecord) -> bool:
        if not record.may_crash_workers or not (quarantined := self._by_worker.get(worker)):
            return True
        return len(quarantined) < min(record.group_size, next(iter(quarantined)).group_size)

    def enter(self, worker: Hashable, record: CrashRecord) -> None:
        if record.may_crash_workers:
            self._by_worker[worker][record] = None

    def leave(self, worker: Hashable, record: CrashRecord) -> bool:
        """Remove a request, and return whether it was the worker's last in quarantine."""
        if record not in (quarantined := self._by_worker.get(worker, {})):
            return False
        del quarantined[record]
        if not quarantined:
            del self._by_worker[worker]
        return not quarantined


class Bans:
    """Requests that crashed workers recently. Clients retry, and each retry would crash as many workers again."""

    def __init__(self) -> None:
        self._fingerprints: TTLCache[bytes, None] = TTLCache(_MAX_BANS, BAN_S)

    def add(self, job: Job) -> None:
        self._fingerprints[_fingerprint(job)] = None

    def __contains__(self, job: Job) -> bool:
        return bool(self._fingerprints) and _fingerprint(job) in self._fingerprints

    def check(self, job: Job) -> None:
        if job in self:
            raise _crash_error(f"refused: workers died or hung on an identical request in the last {BAN_S:g} s")


def _crash_error(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.INTERNAL, message, reason="worker_crashed")


def _fingerprint(job: Job) -> bytes:
    """A hash of the request without its seed, which the gateway picks again for a retry."""
    prompt, sampling = job.prompt, job.generation.sampling.SerializeToString(deterministic=True)
    parts = [prompt.token_ids, sampling, prompt.grammar.SerializeToString(), job.target.cache_salt.encode()]
    parts += (item.digest for item in prompt.media)
    return sha256(b"".join(sha256(part).digest() for part in parts)).digest()
