"""One accepted request: the output of its choices, from the worker's tokens to the client's messages."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import InitVar, dataclass, field

from farspan.protos.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
)
from farspan.protos.v1.inference_pb2 import ChoiceDelta, Reply, Usage
from farspan.protos.v1.parser_pb2 import ParseDelta
from farspan.protos.v1.worker_pb2 import RequestStart, WorkerSampling
from farspan.rpc.errors import RequestError
from farspan.services.api.deltas import join_output
from farspan.services.gateway.requests.logprobs import Row, add_logprob, tokens_per_message
from farspan.services.gateway.requests.placement import Placement
from farspan.services.gateway.requests.prompt_echo import PromptEcho

# A delta keeps alive the parser's whole message, with every other stream's part: 35 KB at 256 streams.
_MAX_UNCOPIED_DELTAS = 8
_BYTES_PER_TOKEN, _BYTES_PER_LOGPROB = 512, 80  # of output that waits to be read
_UNCOUNTED_BYTES = 1 << 20


@dataclass(eq=False, slots=True)
class Choice:
    """One of a request's `n` outputs. Its tokens count only once parsed, since a stop string may cut them off."""

    generation: "Generation"
    index: int
    id: int  # at the worker and the parser
    token_ids: list[int] = field(default_factory=list)
    logprobs: deque[Row] = field(default_factory=deque)  # of tokens not yet sent
    unsent: deque[ParseDelta] = field(default_factory=deque)
    unsent_echo: Iterator[ChoiceDelta] | None = None
    num_parsed_tokens: int = 0
    num_sent_tokens: int = 0
    num_cached_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_retries_without_progress: int = 0  # parser restarts since its last token was parsed
    last_token_at: float = 0.0
    is_parsed: bool = False  # the parser has finished it
    last_call_is_complete: bool | None = None  # None until there is a call
    worker_outcome: FinishReason.ValueType | RequestError | None = None
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED


@dataclass(eq=False, repr=False)
class Generation:
    """A request's output buffer, which a front end reads. Leaving its `with` block cancels what is unfinished.

    The worker never waits for a client, so output may gather here. Times are `time.monotonic()`.
    """

    header: Reply  # the first message: id, model and seed
    num_prompt_tokens: int
    max_model_len: int
    sampling: WorkerSampling  # all but the seeds
    choice_ids: InitVar[Iterable[int]]
    arrived_at: float
    return_token_ids: bool
    token_bytes: list[bytes] | None  # by token id; None unless logprobs were asked for
    on_close: Callable[[], None]
    forces_tool: bool  # its tool_choice names a function
    is_prompt_only: bool = False  # max_tokens was 0, so the worker's one token is dropped
    echo: PromptEcho | None = None  # the first choice's worker request scores the prompt for all
    hold_bytes: Callable[[int], None] = lambda count: None  # for unread output; raises if there is no room

    def __post_init__(self, choice_ids: Iterable[int]) -> None:
        self.choices = [Choice(self, index, choice_id) for index, choice_id in enumerate(choice_ids)]
        if self.echo:
            for choice in self.choices:
                choice.unsent_echo = self.echo.deltas(choice.index)
        self.error: RequestError | None = None
        self.first_token_at: float | None = None
        self.queue_s = self.prefill_s = 0.0  # on the worker that gave the first token
        self.placement = Placement()
        self.num_first_cached_tokens = self.num_matched_tokens = 0  # as in the first RequestStart
        self.num_failovers = 0
        self.is_over = False  # the last message has been read
        self._reason_after_calls = FINISH_REASON_STOP if self.forces_tool else FINISH_REASON_TOOL_CALLS
        self._has_backlog = False
        self._num_unread_tokens, self._num_held_bytes = 0, _UNCOUNTED_BYTES
        self._bytes_per_token = _BYTES_PER_TOKEN + _BYTES_PER_LOGPROB * self.sampling.num_logprobs
        self._num_open = len(self.choices)
        self._unread_choices: dict[Choice, None] = {}
        self._changed = asyncio.Event()
        self.wake = self._changed.set

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.on_close()
        self._unread_choices.clear()  # breaks a reference cycle, to free unread output at once

    @property
    def last_token_at(self) -> float | None:
        return max((choice.last_token_at for choice in self.choices if choice.token_ids), default=None)

    @property
    def num_prompt_logprobs(self) -> int:
        each = self.sampling.HasField("num_prompt_logprobs") * (1 + self.sampling.num_prompt_logprobs)
        return each * self.num_prompt_tokens * len(self.choices)

    def record_start(self, choice: Choice, start: RequestStart, now: float) -> None:
        """Record a choice's first token. A resumption is ignored, so that a failover does not change the usage."""
        if not choice.token_ids:
            choice.num_cached_tokens = start.num_cached_tokens
        if self.first_token_at is None:
            self.first_token_at, self.queue_s, self.prefill_s = now, start.queue_s, start.prefill_s
            self.num_first_cached_tokens, self.num_matched_tokens = start.num_cached_tokens, start.num_matched_tokens

    def accept(self, choice: Choice, delta: ParseDelta) -> None:
        """Buffer a parsed delta. A choice's first and last wake the reader; after the others, `wake` must follow."""
        if not choice.num_parsed_tokens:
            self.wake()
        has_stopped = bool(delta.matched_stop)
        if self.is_prompt_only:
            delta = ParseDelta(finished=delta.finished, failure=delta.failure if delta.HasField("failure") else None)
        choice.unsent.append(delta if len(choice.unsent) < _MAX_UNCOPIED_DELTAS else deepcopy(delta))
        if num_tokens := delta.num_tokens:
            choice.num_parsed_tokens += num_tokens
            choice.num_retries_without_progress = 0
            self._num_unread_tokens += num_tokens
        choice.num_reasoning_tokens += delta.num_reasoning_tokens
        if delta.tool_calls:
            choice.last_call_is_complete = delta.tool_calls[-1].complete
        self._unread_choices[choice] = None
        if not delta.finished:
            return
        self.wake()
        choice.is_parsed = True
        outcome = FINISH_REASON_STOP if has_stopped else choice.worker_outcome
        if outcome is None or delta.HasField("failure"):
            error = RequestError.from_failure(delta.failure)
            self.fail(
                RequestError(error.status, error.message, delta.failure.param or None, delta.failure.reason or None)
            )
        elif isinstance(outcome, RequestError):
            self.fail(outcome)
        elif self.is_prompt_only:
            choice.finish_reason = FINISH_REASON_LENGTH
        elif outcome == FINISH_REASON_STOP and choice.last_call_is_complete is not None:
            choice.finish_reason = self._reason_after_calls if choice.last_call_is_complete else FINISH_REASON_LENGTH
        else:
            choice.finish_reason = outcome

    def hold_unread(self) -> None:
        """Count the most output that has waited to be read. Raises if there is no room for it."""
        while self._num_unread_tokens * self._bytes_per_token > self._num_held_bytes:
            self.hold_bytes(_UNCOUNTED_BYTES)
            self._num_held_bytes += _UNCOUNTED_BYTES

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self.wake()

    async def read(self) -> Reply:
        """Wait for new output, and return it merged. A failure is raised after the output before it. Safe to cancel."""
        while True:
            if self._has_backlog:
                await asyncio.sleep(0)  # a reader that keeps up would otherwise hold the event loop
            await self._changed.wait()  # even with output buffered, so that a busy gateway can pace its readers
            has_output = self._unread_choices and (self.echo is None or self.echo.is_complete)
            if (error := self.error) and not has_output:
                # A copy: the stored error's traceback would hold the whole request in a reference cycle.
                raise RequestError(error.status, error.message, error.param, error.reason)
            reply = self._take_reply() if has_output else Reply()
            self._has_backlog = bool(has_output and self._unread_choices)
            if not self._has_backlog and not self.error:
                self._changed.clear()
            if reply.choices:
                return reply

    def _take_reply(self) -> Reply:
        reply, budget = Reply(), tokens_per_message(self.sampling.num_logprobs)
        while self._unread_choices and budget > 0:
            choice = next(iter(self._unread_choices))
            if choice.unsent_echo and (echoed := next(choice.unsent_echo, None)):
                reply.choices.append(echoed)
                break
            del self._unread_choices[choice]
            count, deltas = 0, []
            while choice.unsent and count < budget:
                deltas.append(choice.unsent.popleft())
                count += deltas[-1].num_tokens
            budget -= count
            finish_reason = FINISH_REASON_UNSPECIFIED if choice.unsent else choice.finish_reason
            if count or finish_reason or deltas[-1].finished:
                joined = reply.choices.add(index=choice.index, finish_reason=finish_reason)
                join_output(deltas, joined)
                self._add_tokens(joined, count)
            if choice.unsent:
                self._unread_choices[choice] = None
            self._num_open -= bool(finish_reason)
        if not self._num_open:
            self.is_over = True
            reply.usage.CopyFrom(self.usage())
        return reply

    def _add_tokens(self, delta: ChoiceDelta, count: int) -> None:
        choice = self.choices[delta.index]
        token_ids = choice.token_ids[choice.num_sent_tokens : choice.num_sent_tokens + count]
        choice.num_sent_tokens += count
        self._num_unread_tokens -= count
        if self.return_token_ids:
            delta.token_ids.extend(token_ids)
        if self.token_bytes is None:
            return
        for token in token_ids:
            add_logprob(delta.logprobs.add, token, choice.logprobs.popleft(), self.token_bytes)

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.num_prompt_tokens,
            completion_tokens=sum(choice.num_sent_tokens for choice in self.choices),
            cached_tokens=min(choice.num_cached_tokens for choice in self.choices),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self.choices),
            draft_tokens=sum(choice.num_draft_tokens for choice in self.choices),
            accepted_draft_tokens=sum(choice.num_accepted_tokens for choice in self.choices),
        )
