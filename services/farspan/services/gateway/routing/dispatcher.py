"""Assigns each request to a worker, and fails it over to another when that one is lost."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
from cachetools import LRUCache

from farspan.common import request_context
from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.index.memory import Match
from farspan.rpc.errors import RequestError
from farspan.services.gateway.clients.base import MAX_TRIES, ServiceLost, unavailable
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.requests.generation import Choice, Generation
from farspan.services.gateway.requests.job import Job
from farspan.services.gateway.requests.placement import Placement
from farspan.services.gateway.routing.backlog import Backlog
from farspan.services.gateway.routing.crash_guard import Bans, CrashRecord, Quarantine
from farspan.services.gateway.routing.disaggregation import Disaggregation, Survey
from farspan.services.gateway.routing.policy import POLICIES, Candidate
from farspan.services.gateway.routing.roles import stream_workers
from farspan.services.gateway.routing.route_span import RouteSpan
from farspan.services.gateway.routing.workers import Fleet, vocabularies_match

logger = logging.getLogger(__name__)

NO_WORKER = "no worker is available: they are still starting, or have stopped"
_MAX_HINTS = 65_536
_DEADLINE_CHECK_S = 0.25


@dataclass(eq=False, slots=True)
class _Assignment:
    """A request and its current worker. The choices stay together, since they share the prompt's blocks."""

    job: Job
    worker: WorkerLink | None = None
    is_sent: bool = False
    numerics_id: str | None = None  # of the worker that gave its latest tokens
    span: RouteSpan | None = None  # until the first token from `worker`
    survey: Survey | None = None  # from routing until it is sent
    crashes: CrashRecord = field(default_factory=CrashRecord)


class Dispatcher:
    def __init__(self, config: GatewayConfig, fleet: Fleet, give_up: Callable[[Job, RequestError], None]) -> None:
        self._give_up = give_up
        self._config = config
        self._fleet = fleet
        self._policy = POLICIES[config.routing_policy]()
        self._bans = Bans()
        self._hinted: LRUCache[int, str] = LRUCache(_MAX_HINTS)  # a hint's hash, and the instance that it last went to
        self._quarantine = Quarantine()
        self._assignments: dict[Generation, _Assignment] = {}
        self._backlog = Backlog()  # a request is in its worker's until that gives it a token
        self.disaggregation = Disaggregation(config, fleet, self._backlog)
        self._unassigned: dict[_Assignment, float] = {}  # with when a compatible worker was last up
        self._changed = asyncio.Event()

    async def start(self, job: Job) -> None:
        """Send the job to a worker, or raise. Either way, `stop` must follow."""
        self._bans.check(job)
        assignment = self._assignments[job.generation] = _Assignment(job)
        for _ in range(MAX_TRIES):
            if not self._compatible_workers(assignment):
                break
            if not (worker := await self._route(assignment)):
                continue
            try:
                if job.prompt.HasField("grammar"):
                    await worker.compile_grammar(job.prompt.grammar)
            except ServiceLost:
                self._unassign(assignment)
                if not worker.is_draining:  # the grammar may be the cause, so this is a crash like any other
                    assignment.crashes.add_crash(was_alone=False)
                    self._unassigned[assignment] = time.monotonic()
                    return self._changed.set()
            if assignment.worker:
                return self._send(assignment, worker)
        raise unavailable(NO_WORKER)

    def stop(self, generation: Generation) -> None:
        """Cancel whatever is still running."""
        if assignment := self._assignments.pop(generation, None):
            self._unassigned.pop(assignment, None)
            self._unassign(assignment)

    def choice_started(self, choice: Choice, num_cached_tokens: int) -> None:
        assignment = self._assignments[choice.generation]
        assignment.crashes.num_consecutive_crashes = 0
        if assignment.worker:
            assignment.numerics_id = assignment.worker.info.arithmetic
        if assignment.span:
            assignment.span.record_cache_hit(choice.generation.num_prompt_tokens, num_cached_tokens)
        self._end_prefill(assignment)

    def choice_ended(self, choice: Choice) -> None:
        """Release a finished choice. If the parser finished it first, it is cancelled on the worker."""
        assignment = self._assignments[choice.generation]
        if worker := assignment.worker:
            self._release_choice(assignment, worker, choice)
            if assignment.span and not assignment.job.unfinished:
                self._end_prefill(assignment)

    def worker_changed(self, worker: WorkerLink) -> None:
        self._changed.set()
        if worker.is_up:
            return
        awaiting_first_token = set(self._backlog.jobs(worker))
        self.disaggregation.worker_lost(worker)
        for assignment in [it for it in self._assignments.values() if it.worker is worker]:
            was_running = assignment.is_sent and assignment.job.unfinished
            self._unassign(assignment)
            if not was_running:
                continue
            assignment.job.generation.num_failovers += 1
            was_alone = awaiting_first_token <= {assignment.job}
            error = None if worker.is_draining else assignment.crashes.add_crash(was_alone)
            if error is None:
                self._unassigned[assignment] = time.monotonic()
                continue
            if error.status == grpc.StatusCode.INTERNAL:
                self._bans.add(assignment.job)
            self._give_up(assignment.job, error)
        self._quarantine.form_groups([assignment.crashes for assignment in self._unassigned])

    async def run(self) -> None:
        """Resume the requests that have lost their workers, until cancelled."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DEADLINE_CHECK_S if self._unassigned else None):
                    await self._changed.wait()
            self._changed.clear()
            await self._resume_all()

    async def _resume_all(self) -> None:
        """Apart from `run`, whose loop variable would keep the last request in memory."""
        for assignment in list(self._unassigned):
            if assignment in self._unassigned:
                await self._resume(assignment)

    async def _resume(self, assignment: _Assignment) -> None:
        job, timeout_s = assignment.job, self._config.failover_timeout_s
        if not job.unfinished:  # a stop string was on its way through the parser
            del self._unassigned[assignment]
        elif self._compatible_workers(assignment):
            self._unassigned[assignment] = time.monotonic()
            if worker := await self._route(assignment):
                del self._unassigned[assignment]
                self._send(assignment, worker)
                with request_context.bound(job.context):
                    logger.info("resuming on the worker at %s", worker.address)
                    if assignment.numerics_id not in (None, worker.info.arithmetic):
                        logger.warning("that worker has different numerics, so the rest of the reply may differ")
        elif time.monotonic() - self._unassigned[assignment] >= timeout_s:
            del self._unassigned[assignment]
            message = f"the worker became unavailable during the request, and no other took over within {timeout_s:g} s"
            self._give_up(job, unavailable(message))

    def _compatible_workers(self, assignment: _Assignment) -> list[WorkerLink]:
        """The workers with the request's model whose context fits its longest reply, or else its next token."""
        job, generation = assignment.job, assignment.job.generation
        has_media = bool(job.prompt.media)
        same_model = [
            worker
            for worker in self._fleet.available
            if worker.info.model_identity == job.target.model_identity
            and vocabularies_match(worker.info.vocabulary_id, job.target.vocabulary_id)
            and (worker.info.accepts_media or not has_media)
        ]
        longest = max((len(choice.token_ids) for choice in job.unfinished), default=0)
        for num_new_tokens in (generation.sampling.max_tokens, longest + 1):
            length = generation.num_prompt_tokens + num_new_tokens
            if fitting := [worker for worker in same_model if worker.info.max_model_len >= length]:
                return stream_workers(fitting)
        return []

    def _eligible_workers(self, assignment: _Assignment) -> list[WorkerLink]:
        """The workers that may take the request. Its earlier numerics are preferred, to keep the reply exact."""
        workers = self._compatible_workers(assignment)
        workers = [worker for worker in workers if worker.info.arithmetic == assignment.numerics_id] or workers
        return [worker for worker in workers if self._quarantine.admits(worker, assignment.crashes)]

    async def _route(self, assignment: _Assignment) -> WorkerLink | None:
        """Choose a worker, and count the request into its load. None if there is none, or the request has gone."""
        job, generation = assignment.job, assignment.job.generation
        if not (workers := self._eligible_workers(assignment)):
            return None
        span = RouteSpan(job.context.traceparent, self._config.routing_policy, generation.num_failovers)
        matches: dict[WorkerLink, Match] = {}
        survey, may_pull = None, self.disaggregation.may_help(job)
        if may_pull or span.is_recording or (self._policy.reads_index and len(workers) > 1):
            matches = await self._fleet.lookup(job.block_hashes, self._fleet.up)
            if may_pull:
                survey = await self.disaggregation.survey(job, workers, matches)
                matches = {worker: survey.best_match(worker) for worker in matches}
            workers = self._eligible_workers(assignment)
        if not workers or generation not in self._assignments or not job.unfinished:
            span.end()
            return None
        candidates = [self._candidate(worker, matches.get(worker, Match()), job) for worker in workers]
        chosen = self._policy.choose(job.block_hashes, generation.num_prompt_tokens, candidates)
        worker = assignment.worker = workers[chosen]
        if job.routing_key is not None:
            self._hinted[job.routing_key] = worker.info.incarnation
        assignment.span, assignment.survey = span, survey
        span.record_worker(worker, matches)
        if generation.first_token_at is None:
            generation.placement = _placement(worker, matches)
        worker.choice_ids.update(choice.id for choice in job.unfinished)
        num_held = candidates[chosen].num_held_blocks * BLOCK_SIZE
        self._backlog.put(worker, job, job.block_hashes, generation.num_prompt_tokens - num_held)
        self._quarantine.enter(worker, assignment.crashes)
        return worker

    def _candidate(self, worker: WorkerLink, match: Match, job: Job) -> Candidate:
        is_hinted = job.routing_key is not None and self._hinted.get(job.routing_key) == worker.info.incarnation
        return self._backlog.candidate(worker, match, job.block_hashes, is_hinted)

    def _send(self, assignment: _Assignment, worker: WorkerLink) -> None:
        job, source = assignment.job, None
        if assignment.span and assignment.survey:
            source = self.disaggregation.start(job, worker, assignment.survey)
            assignment.span.record_source(source)
        job.send_to_worker(worker.outbox, source)
        assignment.is_sent, assignment.survey = True, None

    def _release_choice(self, assignment: _Assignment, worker: WorkerLink, choice: Choice) -> None:
        if choice.id in worker.choice_ids:
            worker.choice_ids.remove(choice.id)
            if assignment.is_sent and choice.worker_outcome is None and worker.is_up:
                worker.outbox.next_message().cancel.append(choice.id)

    def _unassign(self, assignment: _Assignment) -> None:
        if worker := assignment.worker:
            for choice in assignment.job.generation.choices:
                self._release_choice(assignment, worker, choice)
            self._end_prefill(assignment)
            assignment.worker, assignment.is_sent = None, False

    def _end_prefill(self, assignment: _Assignment) -> None:
        if assignment.span is None or (worker := assignment.worker) is None:
            return
        assignment.span.end()
        assignment.span = None
        self._backlog.remove(worker, assignment.job)
        self.disaggregation.stop(assignment.job)
        if self._quarantine.leave(worker, assignment.crashes):
            self._changed.set()


def _placement(worker: WorkerLink, matches: dict[WorkerLink, Match]) -> Placement:
    return Placement(
        worker.address,
        worker.info.incarnation,
        not worker.info.prefix_caching_disabled,
        max((match.num_held for other, match in matches.items() if other is not worker), default=0),
        max((match.num_known for match in matches.values()), default=0),
    )
