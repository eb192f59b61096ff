"""The step loop: plan, launch, and turn what comes back into outputs."""

import time
from collections import abc
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import repeat

from farspan.model_worker.engine.admission import new_sequence
from farspan.model_worker.engine.choices import Choices
from farspan.model_worker.engine.request import EngineInfo, FinishReason, Output, Request, SpeculationCounts, Timings
from farspan.model_worker.multimodal.encoder_cache import MediaEmbedder
from farspan.model_worker.runner.model_runner import LaunchedStep, ModelRunner
from farspan.model_worker.runner.outputs import SampledToken
from farspan.model_worker.sampling import SamplingParams, SamplingState
from farspan.model_worker.scheduling.connector import KVLoadError
from farspan.model_worker.scheduling.leases import Leases
from farspan.model_worker.scheduling.peer_connector import PeerConnector
from farspan.model_worker.scheduling.peers import KVSource
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.scheduling.sequence import Chunk, Sequence


@dataclass(slots=True)
class _Job:
    request_id: Hashable
    params: SamplingParams
    timings: Timings
    source: KVSource | None
    speculation: SpeculationCounts = field(default_factory=SpeculationCounts)
    sampling: SamplingState | None = None  # made at the first sample, so that a queued request holds no device memory


class Engine:
    """The scheduler and the model runner, joined in a step loop that one thread drives. `start_engine` makes it.

    With `overlap`, a step is launched before the results of the one before are read, so the device never waits for
    the host. Tokens that the host has not seen yet feed the new step on the device. A request that turns out to have
    stopped wastes one token, which is neither reported nor added to the prefix cache.
    """

    def __init__(
        self,
        info: EngineInfo,
        scheduler: Scheduler,
        runner: ModelRunner,
        overlap: bool,
        media: MediaEmbedder | None = None,
        peers: PeerConnector | None = None,
    ) -> None:
        self.info = info
        self.scheduler = scheduler
        self.runner = runner
        self.media = media
        self.peers = peers
        self.speculation_counts = SpeculationCounts()
        self._overlap = overlap and runner.can_overlap
        self._sequences: dict[Hashable, Sequence] = {}
        self._jobs: dict[Sequence, _Job] = {}
        self._choices = Choices(scheduler.max_num_seqs)
        self._ended_on_arrival: dict[Hashable, FinishReason] = {}
        self._in_flight: LaunchedStep | None = None
        self._busy_since = 0.0  # when the device began the oldest step that has not been collected

    @property
    def has_work(self) -> bool:
        has_requests = self._jobs or self._ended_on_arrival or self._choices.num_held
        return bool(has_requests or self._in_flight or self.scheduler.connector.is_busy)

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting) + self._choices.num_held

    def add(self, request: Request) -> None:
        """Queue a request, or raise `ValueError` naming what is wrong with it."""
        for each in (request, *request.forks):
            if each.id in self._sequences or each.id in self._ended_on_arrival or each.id in self._choices:
                raise ValueError("id belongs to a request that is still running")
        sequence = new_sequence(request, self.info, self.media)
        if request.lease_id:
            self._start_prefill(request, sequence)
        elif self._choices.add(request):
            self._start(request, sequence)

    def _start_prefill(self, request: Request, sequence: Sequence) -> None:
        if self.peers is None:
            raise ValueError("prefill_lease_id needs a worker that can move KV blocks, and --kv-transport is off here")
        self.peers.leases.check_id(request.lease_id)
        self._start(request, sequence)
        self.peers.leases.add(request.lease_id, sequence)

    def _start(self, request: Request, sequence: Sequence) -> None:
        if reason := check_stop(sequence, request.params, ()):
            self._ended_on_arrival[request.id] = reason
            self._choices.on_end(request.id)
            return
        if self.peers and request.source:
            self.peers.add_source(sequence, request.source)
        self.scheduler.add(sequence)
        self._sequences[request.id] = sequence
        self._jobs[sequence] = _Job(request.id, request.params, Timings(time.time_ns()), request.source)

    def cancel(self, request_id: Hashable) -> None:
        """Drop a request, which gets no further output. Unknown ids are ignored."""
        self._ended_on_arrival.pop(request_id, None)
        self._choices.on_end(request_id)
        if request_id in self._sequences:
            self._drop(self._sequences[request_id])

    def step(self) -> list[Output]:
        for request in self._choices.to_start():
            self._start(request, new_sequence(request, self.info, self.media))
        outputs = [Output(request_id, finish_reason=reason) for request_id, reason in self._ended_on_arrival.items()]
        self._ended_on_arrival.clear()
        if self._in_flight is None:
            self._busy_since = time.monotonic()
        chunks, launched = self.scheduler.plan(), None
        try:
            launched = self._launch(chunks)
        except KVLoadError as error:
            failed = self.scheduler.retract(chunks, error.pages)
            outputs += [self._output(sequence, (), FinishReason.KV_LOAD_FAILED) for sequence in failed]
        if not (chunks or outputs or self._in_flight):
            self.scheduler.connector.wait()
        if self._overlap:
            launched, self._in_flight = self._in_flight, launched
        outputs += self._collect(launched) if launched else ()
        return outputs + self._end_prefills(self.peers.leases) if self.peers else outputs

    def generate(self, requests: Iterable[Request]) -> dict[Hashable, Output]:
        """Run requests to their ends. Each one's outputs are joined."""
        for request in requests:
            self.add(request)
        joined: dict[Hashable, Output] = {}
        while self.has_work:
            for output in self.step():
                whole = joined.get(output.request_id) or Output(output.request_id)
                whole.token_ids += output.token_ids
                whole.logprobs += output.logprobs
                whole.prompt_logprobs += output.prompt_logprobs
                lists = {name: getattr(whole, name) for name in ("token_ids", "logprobs", "prompt_logprobs")}
                joined[output.request_id] = replace(output, **lists)
        return joined

    def _launch(self, chunks: list[Chunk]) -> LaunchedStep | None:
        if not chunks:
            return None
        for chunk in chunks:
            job = self._jobs[chunk.sequence]
            if not job.timings.scheduled_ns:  # a pull counts as prefill, and not as queueing
                job.timings.scheduled_ns = (job.source and job.source.opened_ns) or time.time_ns()
        return self.runner.launch(chunks, [self._sampling_state(chunk.sequence) for chunk in chunks if chunk.samples])

    def _sampling_state(self, sequence: Sequence) -> SamplingState:
        job = self._jobs[sequence]
        if job.sampling is None:
            tokens, split = sequence.token_ids, sequence.num_prompt_tokens
            job.sampling = self.runner.sampler.start(job.params, tokens[:split], tokens[split:])
            sequence.can_sample = job.sampling.is_ready
        return job.sampling

    def _collect(self, step: LaunchedStep) -> list[Output]:
        scored = [it for it in step.scored if it.sequence in self._jobs]
        outputs = [Output(self._jobs[it.sequence].request_id, prompt_logprobs=it.wait()) for it in scored]
        results = zip(step.sampled.wait(), step.num_drafted or repeat(0), strict=False)
        began, self._busy_since = self._busy_since, time.monotonic()
        self.scheduler.record_step_time(step.chunks, self._busy_since - began)
        for chunk in step.chunks:
            tokens, num_drafted = next(results) if chunk.samples else ((), 0)
            if chunk.sequence not in self._jobs:
                continue  # it ended while the step ran
            if tokens:
                outputs.append(self._accept(chunk, tokens, num_drafted))
            else:
                self.scheduler.commit(chunk, ())
        return outputs

    def _accept(self, chunk: Chunk, tokens: abc.Sequence[SampledToken], num_drafted: int) -> Output:
        """Keep the sampled tokens up to the one that ends the request, if any does."""
        sequence, job = chunk.sequence, self._jobs[chunk.sequence]
        if not job.timings.first_token_ns:
            job.timings.first_token_ns = time.time_ns()
            self._choices.on_first_token(job.request_id)
        token_ids, reason = [], None
        for token in tokens:
            if token.failed:
                is_dead_end = self._sampling_state(sequence).is_dead_end
                reason = FinishReason.GRAMMAR_DEAD_END if is_dead_end else FinishReason.SAMPLING_FAILED
                break
            token_ids.append(token.token_id)
            if reason := check_stop(sequence, job.params, token_ids):
                break
        if token_ids:
            self.scheduler.commit(chunk, token_ids)
        for counts in (job.speculation, self.speculation_counts):
            counts.add(num_drafted, min(len(tokens) - 1, len(token_ids)))
        return self._output(sequence, tokens[: len(token_ids)], reason)

    def _output(self, sequence: Sequence, tokens: abc.Sequence[SampledToken], reason: FinishReason | None) -> Output:
        job = self._jobs[sequence]
        if reason is not None:
            self._drop(sequence)
        num_top = job.params.num_logprobs
        return Output(
            job.request_id,
            token_ids=[token.token_id for token in tokens],
            logprobs=[] if num_top is None else [token.logprobs(num_top) for token in tokens],
            finish_reason=reason,
            num_cached_tokens=sequence.num_cached_tokens,
            num_matched_tokens=sequence.num_matched_tokens,
            num_preemptions=sequence.num_preemptions,
            num_draft_tokens=job.speculation.num_draft_tokens,
            num_accepted_tokens=job.speculation.num_accepted_tokens,
            timings=job.timings,
            failure=self.scheduler.connector.load_failure if reason is FinishReason.KV_LOAD_FAILED else "",
        )

    def _end_prefills(self, leases: Leases) -> list[Output]:
        """A prefill-only request ends once it is computed. Its sequence stays for as long as its lease."""
        reported, ended = leases.poll()
        outputs = [replace(self._output(it, (), None), finish_reason=FinishReason.LENGTH) for it in reported]
        for sequence in ended:
            self._drop(sequence)
        return outputs

    def _drop(self, sequence: Sequence) -> None:
        del self._sequences[request_id := self._jobs.pop(sequence).request_id]
        self._choices.on_end(request_id)
        self.scheduler.end(sequence)


def check_stop(sequence: Sequence, params: SamplingParams, new_ids: abc.Sequence[int]) -> FinishReason | None:
    """Why the sequence ends once `new_ids` are appended, or None if it goes on."""
    length = len(sequence.token_ids) + len(new_ids)
    if length > sequence.num_prompt_tokens and (new_ids or sequence.token_ids)[-1] in params.stop_token_ids:
        return FinishReason.STOP
    return FinishReason.LENGTH if length >= sequence.max_len else None
