"""Disaggregated prefill and decode: decides which peer, if any, supplies a prompt's blocks to a stream's worker.

The stream's worker computes whatever does not arrive, so nothing here can fail a request.
"""

import asyncio
import logging
import secrets
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

from farspan import tracing
from farspan.common import request_context
from farspan.kv_store.block_hash import BLOCK_SIZE, foreign_hashes, split_hashes
from farspan.kv_store.index.memory import Match
from farspan.protos.v1.worker_pb2 import KvSource, RequestEnd
from farspan.rpc.errors import RequestError
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.requests.job import Job
from farspan.services.gateway.routing import roles
from farspan.services.gateway.routing.backlog import Backlog
from farspan.services.gateway.routing.crash_guard import Bans
from farspan.services.gateway.routing.policy import POLICIES
from farspan.services.gateway.routing.workers import Fleet

logger = logging.getLogger(__name__)

MIN_PULLED_TOKENS = 1024  # fewer are computed, since a pull waits for a step or two on each side
_FIRST_PREFILL_ID = 1 << 63  # above every choice's


@dataclass(frozen=True, slots=True)
class _Prefix:
    """The leading blocks of a prompt that a worker will have without computing them, and whence."""

    num_blocks: int
    source: KvSource | None = None  # None: its own cache


@dataclass(eq=False, slots=True)
class _Prefill:
    """A prefill-only request, until its worker has computed it."""

    id: int
    job: Job
    worker: WorkerLink
    span: tracing.Span


@dataclass(frozen=True, slots=True)
class Survey:
    """What the index knows of one prompt."""

    matches: dict[WorkerLink, Match]
    block_hashes: dict[str, bytes]  # by model identity
    # Blocks that a decode worker has from prefill workers that round differently. They are cached under other hashes,
    # so they make a transfer shorter, but are of no use without a prefill.
    foreign_matches: dict[WorkerLink, Match]

    def best_match(self, worker: WorkerLink) -> Match:
        found = (it.get(worker, Match()) for it in (self.matches, self.foreign_matches))
        return max(found, key=lambda match: match.num_held)


class Disaggregation:
    def __init__(self, config: GatewayConfig, fleet: Fleet, backlog: Backlog) -> None:
        self._min_tokens = config.disaggregation_min_tokens
        self._fleet = fleet
        self._backlog = backlog
        self._policy = POLICIES[config.routing_policy]()
        self._ids = count(_FIRST_PREFILL_ID)
        self._by_id: dict[int, _Prefill] = {}
        self._by_job: dict[Job, _Prefill] = {}
        self._suspects = Bans()  # requests that a prefill worker died under

    def may_help(self, job: Job) -> bool:
        """Whether a peer might supply some of this prompt, whichever worker gets it."""
        generation = job.generation
        is_long = generation.num_prompt_tokens >= min(self._min_tokens, MIN_PULLED_TOKENS)
        needs_every_logit = generation.sampling.HasField("num_prompt_logprobs")
        return is_long and not needs_every_logit and sum(bool(it.info.kv_transport) for it in self._fleet.up) > 1

    async def survey(self, job: Job, workers: list[WorkerLink], matches: dict[WorkerLink, Match]) -> Survey:
        """Add to `matches` what is cached under other hashes than the job's. `workers` may get its stream."""
        survey = Survey(dict(matches), {job.target.model_identity: job.block_hashes}, {})
        kinds = {(it.info.role, it.info.arithmetic, it.info.kv_transport): it for it in workers}.values()
        foreign: defaultdict[tuple[str, str], dict[WorkerLink, None]] = defaultdict(dict)
        for worker in kinds:
            for peer in self._pool(job, worker, 0):
                if not roles.can_share_cache(peer.info, worker.info):
                    foreign[peer.info.model_identity, peer.info.arithmetic][peer] = None
        for (identity, arithmetic), peers in foreign.items():
            if identity not in survey.block_hashes:
                survey.block_hashes[identity] = await asyncio.to_thread(job.hash_blocks_for, identity)
            theirs = survey.block_hashes[identity]
            pulled = await asyncio.to_thread(
                foreign_hashes, job.target.model_identity, arithmetic, split_hashes(theirs)
            )
            survey.matches.update(await self._fleet.lookup(theirs, list(peers)))
            found = await self._fleet.lookup(b"".join(pulled), workers)
            survey.foreign_matches.update({worker: match for worker, match in found.items() if match.num_held})
        return survey

    def start(self, job: Job, worker: WorkerLink, survey: Survey) -> KvSource | None:
        """Choose the source for a job that is about to go to `worker`, and start any prefill there."""
        prefix = self._best_prefix(job, worker, survey)
        pool = [
            it for it in self._pool(job, worker, prefix.num_blocks) if it.info.model_identity in survey.block_hashes
        ]
        if pool:
            prefix = _Prefix(_num_reusable_blocks(job), self._start_prefill(job, pool, survey))
        if prefix.source:
            self._backlog.put(worker, job, job.block_hashes, _num_tokens_after(job, prefix.num_blocks))
        return prefix.source

    def stop(self, job: Job) -> None:
        """Cancel the job's prefill, if that is still under way."""
        if prefill := self._by_job.get(job):
            prefill.worker.outbox.next_message().cancel.append(prefill.id)
            self._end(prefill, "cancelled")

    def job_of(self, request_id: int) -> Job | None:
        """The job that a prefill-only request is for."""
        return prefill.job if (prefill := self._by_id.get(request_id)) else None

    def request_ended(self, end: RequestEnd) -> None:
        if (prefill := self._by_id.get(end.request_id)) is None:
            return
        if end.HasField("failure"):
            error = RequestError.from_failure(end.failure)
            prefill.span.fail(error.status.name)
            with request_context.bound(prefill.job.context):
                logger.warning("the prefill worker at %s failed a prompt: %s", prefill.worker.address, error.message)
        self._end(prefill, "failed" if end.HasField("failure") else "computed")

    def worker_lost(self, worker: WorkerLink) -> None:
        """Any of its prompts may be the cause, so for a while none of them goes to another prefill worker."""
        for prefill in [it for it in self._by_id.values() if it.worker is worker]:
            if not worker.is_draining:
                self._suspects.add(prefill.job)
            prefill.span.fail("UNAVAILABLE")
            self._end(prefill, "lost")

    def _pool(self, job: Job, worker: WorkerLink, num_held_blocks: int) -> list[WorkerLink]:
        """The workers that may compute the rest of the prompt for `worker`: none, if it should do that itself."""
        if _num_tokens_after(job, num_held_blocks) < self._min_tokens or num_held_blocks >= _num_reusable_blocks(job):
            return []
        num_tokens, has_media = job.generation.num_prompt_tokens, bool(job.prompt.media)
        fitting = [
            it
            for it in self._fleet.available
            if it.info.max_model_len > num_tokens and (it.info.accepts_media or not has_media)
        ]
        pool = roles.prefill_workers(fitting, worker.info)
        return [] if pool and job in self._suspects else pool

    def _best_prefix(self, job: Job, worker: WorkerLink, survey: Survey) -> _Prefix:
        """What `worker` holds, or what a peer has on its device, if pulling that is cheaper than computing it."""
        best = _Prefix(survey.matches.get(worker, Match()).num_held)
        enough = best.num_blocks + MIN_PULLED_TOKENS // BLOCK_SIZE
        for peer, match in survey.matches.items() if self._policy.reads_index else ():
            num_blocks = min(match.num_held - match.num_offloaded, _num_reusable_blocks(job))
            if num_blocks >= enough and peer.is_up and roles.can_share_cache(peer.info, worker.info):
                best, enough = _Prefix(num_blocks, _source_at(peer)), num_blocks + 1
        return best

    def _start_prefill(self, job: Job, pool: list[WorkerLink], survey: Survey) -> KvSource:
        hashes = [survey.block_hashes[it.info.model_identity] for it in pool]
        candidates = [
            self._backlog.candidate(worker, survey.matches.get(worker, Match()), own)
            for worker, own in zip(pool, hashes, strict=True)
        ]
        chosen = self._policy.choose(job.block_hashes, job.generation.num_prompt_tokens, candidates)
        worker, lease_id = pool[chosen], secrets.token_hex(16)
        prefix = self._best_prefix(job, worker, survey)  # a conversation's replies are only on its decode worker
        attributes = {"farspan.worker.address": worker.address, "farspan.worker.incarnation": worker.info.incarnation}
        prefill = _Prefill(
            next(self._ids), job, worker, tracing.start("remote_prefill", job.context.traceparent, attributes)
        )
        self._by_id[prefill.id] = self._by_job[job] = prefill
        worker.choice_ids.add(prefill.id)
        num_held = max(prefix.num_blocks, candidates[chosen].num_held_blocks)
        self._backlog.put(worker, job, hashes[chosen], _num_tokens_after(job, num_held))

        request = job.add_prompt(worker.outbox, prefill.id, hashes[chosen], prefix.source)
        request.prefill_lease_id, request.traceparent = lease_id, prefill.span.traceparent
        return _source_at(worker, lease_id)

    def _end(self, prefill: _Prefill, ending: str) -> None:
        del self._by_id[prefill.id], self._by_job[prefill.job]
        prefill.worker.choice_ids.remove(prefill.id)
        self._backlog.remove(prefill.worker, prefill.job)
        prefill.span.set({"farspan.ending": ending})
        prefill.span.end()


def _source_at(worker: WorkerLink, lease_id: str = "") -> KvSource:
    return KvSource(address=worker.address, incarnation=worker.info.incarnation, lease_id=lease_id)


def _num_reusable_blocks(job: Job) -> int:
    """The last token is always computed by the stream's worker."""
    return (job.generation.num_prompt_tokens - 1) // BLOCK_SIZE


def _num_tokens_after(job: Job, num_blocks: int) -> int:
    return job.generation.num_prompt_tokens - num_blocks * BLOCK_SIZE
