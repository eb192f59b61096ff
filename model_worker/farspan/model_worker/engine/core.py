"""The step loop: plan, launch, and turn what comes back into outputs."""

import time
from collections import abc
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import repeat

from farspan.kv_store.block_hash import BLOCK_SIZE, root_hash
from farspan.model_worker.engine.request import Ending, Output, Request, SpeculationCounts, Timings, checked_token_ids
from farspan.model_worker.multimodal.encoder_cache import MediaEmbedder
from farspan.model_worker.runner.model_runner import LaunchedStep, Runner
from farspan.model_worker.runner.outputs import Draw
from farspan.model_worker.sampling import SamplingParams, SamplingState
from farspan.model_worker.scheduling.scheduler import BlocksLost, Scheduler
from farspan.model_worker.scheduling.sequence import Chunk, Sequence


@dataclass(frozen=True, slots=True)
class EngineInfo:
    model_identity: str
    architecture: str
    backend: str
    dtype: str
    vocab_size: int
    max_model_len: int
    accepts_media: bool = False
    arithmetic: str = ""  # what decides a result's bits, beside the model's identity


@dataclass(slots=True)
class _Job:
    request_id: Hashable
    params: SamplingParams
    timings: Timings
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    sampling: SamplingState | None = None  # made at the first draw, so that a queued request holds no device memory


class Engine:
    """Made by `startup.start_engine`, and driven by one thread.

    With `overlap`, a step is launched before the results of the one before are read, so the device never waits for
    the host. Tokens that the host has not seen yet feed the new step on the device. A request that turns out to have
    stopped wastes one token, which is neither reported nor published to the prefix cache.
    """

    def __init__(
        self, info: EngineInfo, scheduler: Scheduler, runner: Runner, overlap: bool, media: MediaEmbedder | None = None
    ) -> None:
        self.info = info
        self.scheduler = scheduler
        self.runner = runner
        self.media = media
        self.speculation_counts = SpeculationCounts()
        self._overlap = overlap and runner.can_overlap
        self._sequences: dict[Hashable, Sequence] = {}
        self._jobs: dict[Sequence, _Job] = {}
        self._ended_on_arrival: dict[Hashable, Ending] = {}
        self._in_flight: LaunchedStep | None = None
        self._busy_since = 0.0  # when the device began the oldest step that has not been collected

    @property
    def has_work(self) -> bool:
        return bool(self._jobs or self._ended_on_arrival or self._in_flight or self.scheduler.is_busy)

    def add(self, request: Request) -> None:
        """Queue a request, or raise `ValueError` naming what is wrong with it."""
        if request.id in self._sequences or request.id in self._ended_on_arrival:
            raise ValueError("id belongs to a request that is still running")
        sequence = self._new_sequence(request)
        ending = _ending(sequence, request.params)
        if ending is not None:
            self._ended_on_arrival[request.id] = ending
            return
        self.scheduler.add(sequence)
        self._sequences[request.id] = sequence
        self._jobs[sequence] = _Job(request.id, request.params, Timings(time.time_ns()))

    def cancel(self, request_id: Hashable) -> None:
        """Drop a request, which gets no further output. Unknown ids are ignored."""
        self._ended_on_arrival.pop(request_id, None)
        if request_id in self._sequences:
            self._drop(self._sequences[request_id])

    def step(self) -> list[Output]:
        outputs = [Output(request_id, ending=ending) for request_id, ending in self._ended_on_arrival.items()]
        self._ended_on_arrival.clear()
        if self._in_flight is None:
            self._busy_since = time.monotonic()
        chunks, launched = self.scheduler.plan(), None
        try:
            launched = self._launch(chunks)
        except BlocksLost as lost:
            outputs += map(self._give_up, self.scheduler.retract(chunks, lost.pages))
        if not (chunks or outputs or self._in_flight):
            self.scheduler.wait()
        if self._overlap:
            launched, self._in_flight = self._in_flight, launched
        return outputs + self._collect(launched) if launched else outputs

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
                joined[output.request_id] = replace(output, token_ids=whole.token_ids, logprobs=whole.logprobs)
        return joined

    def _new_sequence(self, request: Request) -> Sequence:
        vocab_size, max_model_len = self.info.vocab_size, self.info.max_model_len
        request.params.check(vocab_size)
        if request.params.max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, got {request.params.max_tokens}")
        token_ids = checked_token_ids("prompt_token_ids", request.prompt_ids, vocab_size)
        num_prompt_tokens = len(token_ids)
        if num_prompt_tokens == 0:
            raise ValueError("prompt_token_ids is empty")
        if num_prompt_tokens >= max_model_len:
            raise ValueError(
                f"This model's maximum context length is {max_model_len} tokens. "
                f"The prompt has {num_prompt_tokens}, which leaves no room for output."
            )
        if len(request.block_hashes) not in (0, num_prompt_tokens // BLOCK_SIZE):
            raise ValueError(
                f"block_hashes has {len(request.block_hashes)} hashes for {num_prompt_tokens // BLOCK_SIZE} blocks"
            )
        token_ids += checked_token_ids("generated_token_ids", request.generated_ids, vocab_size)
        max_len = min(num_prompt_tokens + request.params.max_tokens, max_model_len)
        root = root_hash(self.info.model_identity, request.cache_salt)
        sequence = Sequence(token_ids, num_prompt_tokens, max_len, root, list(request.block_hashes))
        if request.media:
            if self.media is None:
                raise ValueError("this model takes only text, and the prompt has an image or a video")
            sequence.media = self.media.place(request.media, num_prompt_tokens, root)
            sequence.media_spans = [span for item in request.media for span in item.spans()]
        return sequence

    def _launch(self, chunks: list[Chunk]) -> LaunchedStep | None:
        if not chunks:
            return None
        for chunk in chunks:
            timings = self._jobs[chunk.sequence].timings
            timings.scheduled_ns = timings.scheduled_ns or time.time_ns()
        return self.runner.launch(chunks, [self._sampling_state(chunk.sequence) for chunk in chunks if chunk.samples])

    def _sampling_state(self, sequence: Sequence) -> SamplingState:
        job = self._jobs[sequence]
        if job.sampling is None:
            tokens, split = sequence.token_ids, sequence.num_prompt_tokens
            job.sampling = self.runner.sampler.start(job.params, tokens[:split], tokens[split:])
            if job.sampling.constraint:
                sequence.is_held = job.sampling.constraint.is_busy
        return job.sampling

    def _collect(self, step: LaunchedStep) -> list[Output]:
        outputs = []
        results = zip(step.draws.wait(), step.num_drafted or repeat(0), strict=False)
        began, self._busy_since = self._busy_since, time.monotonic()
        self.scheduler.record(step.chunks, self._busy_since - began)
        for chunk in step.chunks:
            draws, num_drafted = next(results) if chunk.samples else ((), 0)
            if chunk.sequence not in self._jobs:
                continue  # it ended while the step ran
            if draws:
                outputs.append(self._accept(chunk, draws, num_drafted))
            else:
                self.scheduler.commit(chunk, None)
        return outputs

    def _accept(self, chunk: Chunk, draws: abc.Sequence[Draw], num_drafted: int) -> Output:
        sequence = chunk.sequence
        job = self._jobs[sequence]
        job.timings.first_token_ns = job.timings.first_token_ns or time.time_ns()
        output = Output(job.request_id, [], [], None, sequence.num_cached_tokens, sequence.num_preemptions)
        for draw in draws:
            if draw.failed:
                constraint = job.sampling.constraint if job.sampling else None
                output.ending = Ending.STUCK if constraint and constraint.is_stuck else Ending.FAILED
                break
            if output.token_ids:
                self.scheduler.commit_after_draft(sequence, draw.token_id)
            else:
                self.scheduler.commit(chunk, draw.token_id)
            output.token_ids.append(draw.token_id)
            if job.params.num_logprobs is not None:
                output.logprobs.append(draw.logprobs(job.params.num_logprobs))
            if (ending := _ending(sequence, job.params)) is not None:
                output.ending = ending
                break
        if num_drafted:
            num_accepted = min(len(draws) - 1, len(output.token_ids))
            job.num_draft_tokens += num_drafted
            job.num_accepted_tokens += num_accepted
            self.speculation_counts.add(num_drafted, num_accepted)
        output.num_draft_tokens, output.num_accepted_tokens = job.num_draft_tokens, job.num_accepted_tokens
        output.timings = job.timings
        if output.ending is not None:
            self._drop(sequence)
        return output

    def _give_up(self, sequence: Sequence) -> Output:
        job = self._jobs[sequence]
        self._drop(sequence)
        counts = sequence.num_cached_tokens, sequence.num_preemptions, job.num_draft_tokens, job.num_accepted_tokens
        return Output(job.request_id, [], [], Ending.LOST, *counts, job.timings)

    def _drop(self, sequence: Sequence) -> None:
        del self._sequences[self._jobs.pop(sequence).request_id]
        self.scheduler.end(sequence)


def _ending(sequence: Sequence, params: SamplingParams) -> Ending | None:
    if len(sequence.token_ids) > sequence.num_prompt_tokens and sequence.token_ids[-1] in params.stop_token_ids:
        return Ending.STOP
    return Ending.LENGTH if len(sequence.token_ids) >= sequence.max_len else None
