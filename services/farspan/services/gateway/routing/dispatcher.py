"""Gives each request a worker, and another when that one is lost."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import grpc

from farspan.common import request_context
from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.index.memory import Match
from farspan.rpc.errors import RequestError
from farspan.services.gateway.clients.base import MAX_TRIES, PeerLost, unavailable
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.requests.generation import Choice, Generation
from farspan.services.gateway.requests.job import Job
from farspan.services.gateway.routing.crash_guard import Bans, CrashRecord, Quarantine
from farspan.services.gateway.routing.policy import POLICIES, Candidate, num_shared_blocks
from farspan.services.gateway.routing.route_span import RouteSpan
from farspan.services.gateway.routing.workers import Fleet

logger = logging.getLogger(__name__)

NO_WORKER = "no worker is available: they are still starting, or have stopped"
_MAX_PREFILLS_COMPARED = 32  # on each worker; the index soon knows of older ones
_DEADLINE_CHECK_S = 0.25


@dataclass(eq=False, slots=True)
class _Placement:
    """A request's choices stay together, since they share the prompt's blocks."""

    job: Job
    worker: WorkerLink | None = None
    is_sent: bool = False
    arithmetic: str | None = None  # of the worker that gave its latest tokens
    span: RouteSpan | None = None  # until the first token from `worker`
    crashes: CrashRecord = field(default_factory=CrashRecord)


class Dispatcher:
    def __init__(self, config: GatewayConfig, fleet: Fleet, give_up: Callable[[Job, RequestError], None]) -> None:
        self._give_up = give_up
        self._config = config
        self._fleet = fleet
        self._policy = POLICIES[config.routing_policy]()
        self._bans = Bans()
        self._quarantine = Quarantine()
        self._placements: dict[Generation, _Placement] = {}
        # By worker, the requests with no token from it yet, and how many of their tokens it has to compute.
        self._prefills: defaultdict[WorkerLink, dict[_Placement, int]] = defaultdict(dict)
        self._displaced: dict[_Placement, float] = {}  # with when each last had a worker that could run it
        self._changed = asyncio.Event()

    async def start(self, job: Job) -> None:
        """Send the job to a worker, or raise. Either way, `stop` must follow."""
        self._bans.check(job)
        placement = self._placements[job.generation] = _Placement(job)
        for _ in range(MAX_TRIES):
            if not self._able_workers(placement):
                break
            if not (worker := await self._route(placement)):
                continue
            try:
                if job.prompt.HasField("grammar"):
                    await worker.compile_grammar(job.prompt.grammar)
            except PeerLost:
                self._withdraw(placement)
            if placement.worker:
                return self._send(placement, worker)
        raise unavailable(NO_WORKER)

    def stop(self, generation: Generation) -> None:
        """Cancel whatever is still running."""
        if placement := self._placements.pop(generation, None):
            self._displaced.pop(placement, None)
            self._withdraw(placement)

    def choice_started(self, choice: Choice, num_cached_tokens: int) -> None:
        placement = self._placements[choice.generation]
        placement.crashes.num_strikes = 0
        if placement.worker:
            placement.arithmetic = placement.worker.info.arithmetic
        if placement.span:
            placement.span.explain(choice.generation.num_prompt_tokens, num_cached_tokens)
        self._end_prefill(placement)

    def choice_ended(self, choice: Choice) -> None:
        """The worker has finished it, or the parser has, and the worker is to be told."""
        placement = self._placements[choice.generation]
        if worker := placement.worker:
            self._take_back(placement, worker, choice)
            if placement.span and not placement.job.unfinished:
                self._end_prefill(placement)

    def worker_changed(self, worker: WorkerLink) -> None:
        self._changed.set()
        if worker.is_up:
            return
        unproven = set(self._prefills[worker])
        for placement in [it for it in self._placements.values() if it.worker is worker]:
            was_running = placement.is_sent and placement.job.unfinished
            self._withdraw(placement)
            if not was_running:
                continue
            placement.job.generation.num_failovers += 1
            error = None if worker.is_draining else placement.crashes.add_crash(unproven <= {placement})
            if error is None:
                self._displaced[placement] = time.monotonic()
                continue
            if error.status == grpc.StatusCode.INTERNAL:
                self._bans.add(placement.job)
            self._give_up(placement.job, error)
        del self._prefills[worker]
        self._quarantine.form_groups([placement.crashes for placement in self._displaced])

    async def run(self) -> None:
        """Resume the requests that have lost their workers, until cancelled."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DEADLINE_CHECK_S if self._displaced else None):
                    await self._changed.wait()
            self._changed.clear()
            await self._resume_all()

    async def _resume_all(self) -> None:
        """Apart from `run`, whose loop variable would keep the last request in memory."""
        for placement in list(self._displaced):
            if placement in self._displaced:
                await self._resume(placement)

    async def _resume(self, placement: _Placement) -> None:
        job, timeout_s = placement.job, self._config.failover_timeout_s
        if not job.unfinished:  # a stop string was on its way through the parser
            del self._displaced[placement]
        elif self._able_workers(placement):
            self._displaced[placement] = time.monotonic()
            if worker := await self._route(placement):
                del self._displaced[placement]
                self._send(placement, worker)
                with request_context.bound(job.context):
                    logger.info("resuming on the worker at %s", worker.address)
                    if placement.arithmetic not in (None, worker.info.arithmetic):
                        logger.warning("that worker rounds differently, so the rest of the reply may differ")
        elif time.monotonic() - self._displaced[placement] >= timeout_s:
            del self._displaced[placement]
            message = f"the worker became unavailable during the request, and no other took over within {timeout_s:g} s"
            self._give_up(job, unavailable(message))

    def _able_workers(self, placement: _Placement) -> list[WorkerLink]:
        """Those with room for the longest reply, or failing that, for the next token."""
        job, generation = placement.job, placement.job.generation
        needs_tower = bool(job.prompt.media)
        alike = [
            worker
            for worker in self._fleet.available
            if worker.info.model_identity == job.model_identity and (worker.info.accepts_media or not needs_tower)
        ]
        longest = max((len(choice.token_ids) for choice in job.unfinished), default=0)
        for room in (generation.sampling.max_tokens, longest + 1):
            if able := [it for it in alike if it.info.max_model_len >= generation.num_prompt_tokens + room]:
                return able
        return []

    def _open_workers(self, placement: _Placement) -> list[WorkerLink]:
        """Rounding as before keeps a reply exact, but is not worth failing it for."""
        able = self._able_workers(placement)
        able = [worker for worker in able if worker.info.arithmetic == placement.arithmetic] or able
        return [worker for worker in able if self._quarantine.admits(worker, placement.crashes)]

    async def _route(self, placement: _Placement) -> WorkerLink | None:
        """Choose a worker, and count the request into its load. None if there is none, or the request has gone."""
        job, generation = placement.job, placement.job.generation
        if not (workers := self._open_workers(placement)):
            return None
        span = RouteSpan(job.context.traceparent, self._config.routing_policy, generation.num_failovers)
        matches: dict[WorkerLink, Match] = {}
        if span.is_recording or (self._policy.reads_index and len(workers) > 1):
            asked = self._fleet.up
            found = await self._fleet.index.lookup(job.block_hashes, [worker.info.incarnation for worker in asked])
            matches, workers = dict(zip(asked, found, strict=True)), self._open_workers(placement)
        if not workers or generation not in self._placements or not job.unfinished:
            span.end()
            return None
        candidates = [self._candidate(worker, matches.get(worker, Match()), job) for worker in workers]
        place = self._policy.choose(job.block_hashes, generation.num_prompt_tokens, candidates)
        worker = placement.worker = workers[place]
        placement.span = span
        span.chose(worker, matches)
        worker.choice_ids.update(choice.id for choice in job.unfinished)
        num_held = candidates[place].num_held_blocks * BLOCK_SIZE
        self._prefills[worker][placement] = generation.num_prompt_tokens - num_held
        self._quarantine.enter(worker, placement.crashes)
        return worker

    def _candidate(self, worker: WorkerLink, match: Match, job: Job) -> Candidate:
        prefills = self._prefills[worker]
        latest = islice(reversed(prefills), _MAX_PREFILLS_COMPARED)
        num_coming = max((num_shared_blocks(job.block_hashes, it.job.block_hashes) for it in latest), default=0)
        num_held = max(match.num_held, num_coming)
        num_offloaded = min(match.num_offloaded, num_held - num_coming)
        return Candidate(worker.info.incarnation, num_held, worker.num_requests, sum(prefills.values()), num_offloaded)

    def _send(self, placement: _Placement, worker: WorkerLink) -> None:
        placement.job.send_to_worker(worker.outbox)
        placement.is_sent = True

    def _take_back(self, placement: _Placement, worker: WorkerLink, choice: Choice) -> None:
        if choice.id in worker.choice_ids:
            worker.choice_ids.remove(choice.id)
            if placement.is_sent and choice.worker_outcome is None and worker.is_up:
                worker.outbox.next_message().cancel.append(choice.id)

    def _withdraw(self, placement: _Placement) -> None:
        if worker := placement.worker:
            for choice in placement.job.generation.choices:
                self._take_back(placement, worker, choice)
            self._end_prefill(placement)
            placement.worker, placement.is_sent = None, False

    def _end_prefill(self, placement: _Placement) -> None:
        if placement.span is None or (worker := placement.worker) is None:
            return
        placement.span.end()
        placement.span = None
        del self._prefills[worker][placement]
        if self._quarantine.leave(worker, placement.crashes):
            self._changed.set()
