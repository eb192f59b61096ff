"""Tells a request that kills workers from those that were only beside it.

A request gets a strike when its worker dies, and loses its strikes with its next token. Replies are deterministic, so
the guilty one brings down its next worker before it has a new token. With two strikes a request is a suspect, and a
worker takes one suspect at a time, so that only the guilty one gets a third. Each turn waits out the worker's queue,
so a crowd of suspects, as when all workers die together, first goes in a few groups.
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

SUSPECT_STRIKES = 2
MAX_CRASHES = 8  # in all, for one that yields a token each time before it kills
BAN_S = 60.0
_MAX_BANS = 1024
_NUM_GROUPS = 4


@dataclass(eq=False, slots=True)
class CrashRecord:
    num_strikes: int = 0
    num_crashes: int = 0
    group_size: int = 1  # how many suspects a worker may have while it has this one

    @property
    def is_suspect(self) -> bool:
        return self.num_strikes >= SUSPECT_STRIKES

    def add_crash(self, was_alone: bool) -> RequestError | None:
        """The error to end the request with, if any. `was_alone`: every other request there had yielded a token."""
        self.num_strikes += 1
        self.num_crashes += 1
        if self.num_strikes > SUSPECT_STRIKES + (not was_alone):
            return _guilty(f"this request was stopped, as {self.num_strikes} workers in a row died or hung on it")
        if self.num_crashes >= MAX_CRASHES:
            return unavailable(f"{self.num_crashes} workers died or hung during the request")
        return None


class Quarantine:
    """The suspects that each worker has, until their next token."""

    def __init__(self) -> None:
        self._held: defaultdict[Hashable, dict[CrashRecord, None]] = defaultdict(dict)

    def form_groups(self, displaced: Sequence[CrashRecord]) -> None:
        """One more strike convicts a request that has three, so that one goes alone."""
        group_size = max(1, sum(record.is_suspect for record in displaced) // _NUM_GROUPS)
        for record in displaced:
            record.group_size = group_size if record.num_strikes <= SUSPECT_STRIKES else 1

    def admits(self, worker: Hashable, record: CrashRecord) -> bool:
        if not record.is_suspect or not (held := self._held.get(worker)):
            return True
        return len(held) < min(record.group_size, next(iter(held)).group_size)

    def enter(self, worker: Hashable, record: CrashRecord) -> None:
        if record.is_suspect:
            self._held[worker][record] = None

    def leave(self, worker: Hashable, record: CrashRecord) -> bool:
        """Whether it was the worker's last suspect."""
        if record not in (held := self._held.get(worker, {})):
            return False
        del held[record]
        if not held:
            del self._held[worker]
        return not held


class Bans:
    """Clients retry a failed request, and each retry of a guilty one would cost as many workers again."""

    def __init__(self) -> None:
        self._fingerprints: TTLCache[bytes, None] = TTLCache(_MAX_BANS, BAN_S)

    def add(self, job: Job) -> None:
        self._fingerprints[_fingerprint(job)] = None

    def check(self, job: Job) -> None:
        if self._fingerprints and _fingerprint(job) in self._fingerprints:
            raise _guilty(f"this request is refused, as workers died or hung on the same one in the last {BAN_S:g} s")


def _guilty(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.INTERNAL, message, reason="worker_crashed")


def _fingerprint(job: Job) -> bytes:
    """All but the seed, which the gateway picks afresh for a retry."""
    prompt, sampling = job.prompt, job.generation.sampling.SerializeToString(deterministic=True)
    parts = [prompt.token_ids, sampling, prompt.grammar.format_json.encode(), job.cache_salt.encode()]
    parts += (item.digest for item in prompt.media)
    return sha256(b"".join(sha256(part).digest() for part in parts)).digest()
