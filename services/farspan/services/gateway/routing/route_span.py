"""The span of one routing decision."""

import time
from collections.abc import Mapping

from farspan import tracing
from farspan.kv_store.index.memory import Match
from farspan.protos.v1.worker_pb2 import KvSource
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.routing.policy import explain_misses


class RouteSpan:
    """A span over the index lookup and the decision. It is exported once the worker reports its real cache hit."""

    def __init__(self, traceparent: str, policy: str, num_failovers: int) -> None:
        attributes: tracing.Attributes = {"farspan.route.policy": policy, "farspan.route.failovers": num_failovers}
        self._span = tracing.start("route", traceparent, attributes)
        self.is_recording = self._span.is_recording
        self._end_ns: int | None = None
        self._chosen = Match()
        self._others: list[Match] = []

    def record_worker(self, worker: WorkerLink, matches: Mapping[WorkerLink, Match]) -> None:
        if self.is_recording:
            self._end_ns = time.time_ns()
            self._chosen = matches.get(worker, Match())
            self._others = [match for other, match in matches.items() if other is not worker]
            self._span.set(
                {
                    "farspan.worker.address": worker.address,
                    "farspan.worker.incarnation": worker.info.incarnation,
                    "farspan.worker.requests": worker.num_requests,
                }
            )

    def record_source(self, source: KvSource | None) -> None:
        if source:
            kind = "prefill" if source.lease_id else "cache"
            self._span.set({"farspan.kv_source.address": source.address, "farspan.kv_source.kind": kind})

    def record_cache_hit(self, num_prompt_tokens: int, num_cached_tokens: int) -> None:
        if self.is_recording:
            misses = explain_misses(num_prompt_tokens, num_cached_tokens, self._chosen, self._others)
            self._span.set({"farspan.cache.hit_tokens": num_cached_tokens})
            self._span.set({f"farspan.cache.miss.{cause}_tokens": count for cause, count in misses.items()})

    def end(self) -> None:
        self._span.end(self._end_ns)
