"""One gateway's Run call: its requests go to the engine's thread, and what each step gave them comes back."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import grpc
import numpy as np

from farspan import tracing
from farspan.common import request_context
from farspan.common.request_context import RequestContext
from farspan.model_worker.engine.request import FinishReason, Output, Request
from farspan.model_worker.engine.thread import Cancel, EngineThread, Refusal
from farspan.model_worker.sampling.grammars.errors import GrammarError
from farspan.model_worker.sampling.grammars.library import GrammarLibrary
from farspan.model_worker.server import codec
from farspan.model_worker.server.spans import RequestSpans
from farspan.protos.v1.worker_pb2 import Grammar, WorkerInput, WorkerOutput, WorkerRequest

logger = logging.getLogger(__name__)

MAX_REQUESTS_PER_CALL = 16_384
MAX_UNREAD_MESSAGES = 65_536
_COMPILER_FAILED = "the worker failed to compile the grammar; its log has the cause"

Failure = tuple[grpc.StatusCode, str]


@dataclass(eq=False, slots=True)
class _Ticket:
    """A request's id inside the engine. Gateways choose their ids alone, and may use one again after cancelling."""

    call: "RunCall"
    wire_id: int
    context: RequestContext
    spans: RequestSpans | None = None
    compiling: asyncio.Task[None] | None = None  # its grammar, before it goes to the engine
    last_output: Output | None = None
    num_tokens: int = 0


def deliver(events: Sequence[Output | Refusal]) -> None:
    """Send one step's events, in one message to each gateway that has any."""
    calls = set()
    for event in events:
        ticket = cast(_Ticket, event.request_id)
        ticket.call._note(ticket, event)
        calls.add(ticket.call)
    for call in calls:
        call._post()


class RunCall:
    """One gateway's `Run` stream, with the requests that it has sent. It lives on the event loop."""

    def __init__(self, thread: EngineThread, grammars: GrammarLibrary, incarnation: str) -> None:
        self._thread = thread
        self._grammars = grammars
        self._incarnation = incarnation
        self._tickets: dict[int, _Ticket] = {}
        self._message = WorkerOutput()  # the next to post
        self._outbox: asyncio.Queue[WorkerOutput | Failure | None] = asyncio.Queue()  # the last two end the call
        self._has_more_input = True

    @property
    def has_requests(self) -> bool:
        return bool(self._tickets)

    async def serve(self, inputs: AsyncIterator[WorkerInput], context: Any) -> None:
        """Serve the stream, by writing and not yielding: gRPC may close a generator long after a cancellation."""
        reader = asyncio.create_task(self._read(inputs))
        try:
            await context.send_initial_metadata(())
            while isinstance(item := await self._outbox.get(), WorkerOutput):
                await context.write(item)
            if item:
                await context.abort(*item)
        finally:
            reader.cancel()
            self._cancel_all()

    def end(self, failure: Failure | None = None) -> None:
        """End the call after the messages that are waiting. A failure may overtake those that are on their way."""
        self._outbox.put_nowait(failure)

    async def _read(self, inputs: AsyncIterator[WorkerInput]) -> None:
        try:
            async for message in inputs:
                self._accept(message)
        except Exception as error:
            self._abort(grpc.StatusCode.INVALID_ARGUMENT, f"cannot read a WorkerInput: {error}")
        self._has_more_input = False
        self._post()

    def _accept(self, message: WorkerInput) -> None:
        commands = [self._open(request) for request in message.add]
        commands += map(self._cancel, message.cancel)
        self._thread.send([command for command in commands if command])
        self._post()

    def _open(self, request: WorkerRequest) -> Request | Cancel | None:
        """What to tell the engine now, if anything."""
        if request.id in self._tickets:  # Its RequestEnd would be taken for the first one's, so both end.
            codec.encode_failure(self._message, request.id, grpc.StatusCode.ALREADY_EXISTS, "id is already in use")
            return self._cancel(request.id)
        if len(self._tickets) >= MAX_REQUESTS_PER_CALL:
            reason = f"the worker's queue is full: it takes {MAX_REQUESTS_PER_CALL} requests from a gateway"
            codec.encode_failure(self._message, request.id, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
            return None
        ticket = _Ticket(self, request.id, RequestContext.checked(request.client_request_id, request.traceparent))
        try:
            decoded = codec.decode_request(request, ticket)
        except ValueError as error:
            codec.encode_failure(self._message, request.id, grpc.StatusCode.INVALID_ARGUMENT, str(error))
            return None
        self._tickets[request.id] = ticket
        if tracing.is_sampled(parent := ticket.context.traceparent):
            lengths = np.size(decoded.prompt_ids), np.size(decoded.generated_ids)
            ticket.spans = RequestSpans(parent, self._incarnation, *lengths)
        if request.HasField("grammar"):
            ticket.compiling = asyncio.create_task(self._add_with_grammar(ticket, decoded, request.grammar))
            return None
        return decoded

    async def _add_with_grammar(self, ticket: _Ticket, request: Request, source: Grammar) -> None:
        try:
            grammar = await self._grammars.get(codec.decode_grammar(source))
        except GrammarError as error:
            deliver([Refusal(ticket, str(error))])
        except Exception:  # whatever it is, the request must end
            with request_context.bound(ticket.context):
                logger.exception("compiling a grammar failed")
            codec.encode_failure(self._message, ticket.wire_id, grpc.StatusCode.INTERNAL, _COMPILER_FAILED)
            self._close(ticket, FinishReason.SAMPLING_FAILED.value)
            self._post()
        else:
            self._thread.send([replace(request, params=replace(request.params, grammar=grammar))])

    def _note(self, ticket: _Ticket, event: Output | Refusal) -> None:
        if self._tickets.get(ticket.wire_id) is not ticket:
            return  # cancelled meanwhile
        if isinstance(event, Refusal):
            codec.encode_failure(self._message, ticket.wire_id, grpc.StatusCode.INVALID_ARGUMENT, event.reason)
            self._close(ticket, "refused")
            return
        if event.prompt_logprobs:
            codec.encode_prompt_logprobs(self._message, ticket.wire_id, event.prompt_logprobs)
            return
        codec.encode_output(self._message, ticket.wire_id, event, ticket.last_output)
        if ticket.spans and ticket.last_output is None:
            ticket.spans.first_output(event)
        ticket.last_output = event
        ticket.num_tokens += len(event.token_ids)
        if event.finish_reason is FinishReason.SAMPLING_FAILED:
            with request_context.bound(ticket.context):
                logger.warning("no token could be sampled for a request")
        if event.finish_reason is not None:
            self._close(ticket, event.finish_reason.value)

    def _post(self) -> None:
        if self._message.request_ids or self._message.ends or self._message.prompt_logprobs:
            self._outbox.put_nowait(self._message)
            self._message = WorkerOutput()
        if self._outbox.qsize() > MAX_UNREAD_MESSAGES:
            self._abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"over {MAX_UNREAD_MESSAGES} messages went unread")
        elif not self._has_more_input and not self._tickets:
            self.end()

    def _abort(self, status: grpc.StatusCode, reason: str) -> None:
        self._cancel_all()
        while not self._outbox.empty():
            self._outbox.get_nowait()
        self.end((status, reason))

    def _cancel_all(self) -> None:
        self._thread.send([cancel for wire_id in list(self._tickets) if (cancel := self._cancel(wire_id))])

    def _cancel(self, wire_id: int) -> Cancel | None:
        if (ticket := self._tickets.get(wire_id)) is None:
            return None
        if ticket.compiling:
            ticket.compiling.cancel()
        self._close(ticket, "cancelled")
        return Cancel(ticket)

    def _close(self, ticket: _Ticket, ending: str) -> None:
        del self._tickets[ticket.wire_id]
        if ticket.spans:
            ticket.spans.end(ending, ticket.num_tokens, ticket.last_output)
        ticket.last_output = None  # it points back at the ticket, and both would wait for the collector
