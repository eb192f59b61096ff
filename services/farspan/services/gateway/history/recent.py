"""The latest requests, in bounded memory."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial

from farspan.protos.v1.inference_pb2 import Conversation
from farspan.services.gateway.history.fingerprint import Fingerprint
from farspan.services.gateway.history.misses import Miss, explain
from farspan.services.gateway.history.record import Record
from farspan.services.gateway.requests.generation import Generation
from farspan.services.gateway.requests.job import Job

MAX_RECORDS = 256
MAX_BYTES = 8 << 20  # of fingerprints; that of a million tokens takes 64 KiB


class RecentRequests:
    """A request only leaves its digests here. They are compared with others' when someone asks."""

    def __init__(self) -> None:
        self._records: deque[Record] = deque()  # the newest first
        self._open: dict[Record, Generation] = {}
        self._misses: dict[Record, list[Miss]] = {}
        self._finished_totals: Counter[str] = Counter()
        self._num_requests = self._num_bytes = 0

    def add(self, job: Job, conversation: Conversation | None, prepared_at: float) -> Callable[[], None]:
        """Remember a request that has been routed. Returns the function to call when it ends."""
        generation = job.generation
        self._num_requests += 1
        record = Record(
            self._num_requests,
            generation.header.id,
            Fingerprint.of(job, conversation),
            generation.num_prompt_tokens,
            scores_prompt=generation.sampling.HasField("num_prompt_logprobs"),
            arrived_at=generation.arrived_at,
            prepared_at=prepared_at,
            sent_at=job.first_sent_at or prepared_at,
        )
        self._open[record] = generation
        self._records.appendleft(record)
        self._num_bytes += record.fingerprint.num_bytes
        while len(self._records) > MAX_RECORDS or self._num_bytes > MAX_BYTES:
            oldest = self._records.pop()
            self._num_bytes -= oldest.fingerprint.num_bytes
            self._misses.pop(oldest, None)
        return partial(self._finish, record)

    def latest(self, count: int) -> list[tuple[Record, list[Miss]]]:
        """The newest first. A request has no misses until its first token."""
        self._update_open()
        records = list(self._records)
        for index, record in enumerate(records[:count]):
            if record.first_token_at is not None and record not in self._misses:
                self._misses[record] = explain(record, records[index + 1 :])
        return [(record, self._misses.get(record, [])) for record in records[:count]]

    def totals(self) -> dict[str, int]:
        """Counts since start-up, with those of the open requests so far."""
        self._update_open()
        totals = _token_counts(self._open)
        totals.update(self._finished_totals)
        return {**totals, "requests": self._num_requests}

    def _update_open(self) -> None:
        for record, generation in self._open.items():
            record.update(generation)

    def _finish(self, record: Record) -> None:
        record.finish(self._open.pop(record))
        self._finished_totals.update(_token_counts([record]))


def _token_counts(records: Iterable[Record]) -> Counter[str]:
    started = [record for record in records if record.first_token_at is not None]
    return Counter(
        prompt_tokens=sum(record.num_prompt_tokens for record in started),
        cached_tokens=sum(record.num_cached_tokens for record in started),
        output_tokens=sum(record.num_output_tokens for record in started),
    )
