"""One accepted request: the output of its choices, from the worker's tokens to the client's messages."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from farspan.protos.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
)
from farspan.protos.v1.inference_pb2 import ChoiceDelta, Reply, Usage
from farspan.protos.v1.parser_pb2 import ParseDelta
from farspan.protos.v1.worker_pb2 import RequestLogprobs
from farspan.rpc.errors import RequestError
from farspan.services.replies import join_output

MIN_LOGPROB = -9999.0
# With 20 logprobs each, this many tokens stay well under the 4 MiB that a gRPC client accepts by default.
_MAX_TOKENS_PER_REPLY = 1024


@dataclass(eq=False, slots=True)
class Choice:
    """The worker's tokens count only once the parser has read them, since a stop string may cut them off."""

    generation: "Generation"
    index: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: deque[tuple[float, list[int], list[float]]] = field(default_factory=deque)  # of tokens not yet sent
    unsent: deque[ParseDelta] = field(default_factory=deque)
    num_sent_tokens: int = 0
    num_cached_tokens: int = 0
    num_reasoning_tokens: int = 0
    last_call_is_complete: bool | None = None  # None until there is a call
    worker_outcome: FinishReason.ValueType | RequestError | None = None
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED

    def add_logprobs(self, new: RequestLogprobs) -> None:
        top_ids, top_logprobs = new.top_token_ids[:], new.top_logprobs[:]
        width = len(top_ids) // len(new.logprobs)
        for row, logprob in enumerate(new.logprobs):
            span = slice(row * width, (row + 1) * width)
            self.logprobs.append((logprob, top_ids[span], top_logprobs[span]))


class Generation:
    """The worker never waits for a client. Output gathers here, at most max_tokens a choice, until it is read."""

    def __init__(
        self,
        header: Reply,
        num_prompt_tokens: int,
        num_choices: int,
        return_token_ids: bool,
        token_bytes: list[bytes] | None,
        on_close: Callable[["Generation"], None],
        names_its_tool: bool,
    ) -> None:
        self.header = header  # the first message: id, model and seed
        self.num_prompt_tokens = num_prompt_tokens
        self.choices = [Choice(self, index) for index in range(num_choices)]
        self.is_over = False  # the last message has been read
        self._return_token_ids = return_token_ids
        self._token_bytes = token_bytes
        self._on_close = on_close
        self._reason_after_calls = FINISH_REASON_STOP if names_its_tool else FINISH_REASON_TOOL_CALLS
        self._num_open = num_choices
        self._with_news: dict[Choice, None] = {}
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._on_close(self)

    def accept(self, choice: Choice, delta: ParseDelta) -> None:
        choice.unsent.append(delta)
        choice.num_reasoning_tokens += delta.num_reasoning_tokens
        if delta.tool_calls:
            choice.last_call_is_complete = delta.tool_calls[-1].complete
        self._with_news[choice] = None
        self._changed.set()
        if not delta.finished:
            return
        outcome = FINISH_REASON_STOP if delta.matched_stop else choice.worker_outcome
        if outcome is None:
            self.fail(RequestError.from_failure(delta.failure))
        elif isinstance(outcome, RequestError):
            self.fail(outcome)
        elif outcome == FINISH_REASON_STOP and choice.last_call_is_complete is not None:
            choice.finish_reason = self._reason_after_calls if choice.last_call_is_complete else FINISH_REASON_LENGTH
        else:
            choice.finish_reason = outcome

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._changed.set()

    async def read(self) -> Reply:
        """All that is new, as one message. Raises once the output before a failure is read. Safe to cancel."""
        while True:
            if self._with_news:
                reply = self._drain()
                if reply.choices:
                    return reply
            elif self._error:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    def _drain(self) -> Reply:
        reply, budget = Reply(), _MAX_TOKENS_PER_REPLY
        while self._with_news and budget > 0:
            choice = next(iter(self._with_news))
            del self._with_news[choice]
            count, deltas = 0, []
            while choice.unsent and count < budget:
                deltas.append(choice.unsent.popleft())
                count += deltas[-1].num_tokens
            budget -= count
            ending = FINISH_REASON_UNSPECIFIED if choice.unsent else choice.finish_reason
            if count or ending or deltas[-1].finished:
                joined = reply.choices.add(index=choice.index, finish_reason=ending)
                join_output(deltas, joined)
                self._add_tokens(joined, count)
            if choice.unsent:
                self._with_news[choice] = None
            self._num_open -= bool(ending)
        if not self._num_open:
            self.is_over = True
            reply.usage.CopyFrom(self._usage())
        return reply

    def _add_tokens(self, delta: ChoiceDelta, count: int) -> None:
        choice = self.choices[delta.index]
        token_ids = choice.token_ids[choice.num_sent_tokens : choice.num_sent_tokens + count]
        choice.num_sent_tokens += count
        if self._return_token_ids:
            delta.token_ids.extend(token_ids)
        if self._token_bytes is None:
            return
        for token in token_ids:
            logprob, top_ids, top_logprobs = choice.logprobs.popleft()
            entry = delta.logprobs.add(token_id=token, token_bytes=self._bytes_of(token), logprob=_floored(logprob))
            for other, logprob in zip(top_ids, top_logprobs, strict=True):
                entry.top.add(token_id=other, token_bytes=self._bytes_of(other), logprob=_floored(logprob))

    def _bytes_of(self, token: int) -> bytes:
        return self._token_bytes[token] if self._token_bytes and token < len(self._token_bytes) else b""

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.num_prompt_tokens,
            completion_tokens=sum(choice.num_sent_tokens for choice in self.choices),
            cached_tokens=min(choice.num_cached_tokens for choice in self.choices),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self.choices),
        )


def _floored(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB  # NaN too
