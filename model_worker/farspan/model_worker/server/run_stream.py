"""One gateway's Run call: its requests go to the engine's thread, and what each step gave them comes back."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakValueDictionary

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
from farspan.model_worker.server.media import RequestMedia
from farspan.model_worker.server.peer_client import PeerClient
from farspan.model_worker.server.spans import RequestSpans
from farspan.protos.v1.worker_pb2 import Grammar, KvSource, WorkerInput, WorkerOutput, WorkerRequest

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
    media: RequestMedia
    spans: RequestSpans | None = None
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

    def __init__(
        self, thread: EngineThread, grammars: GrammarLibrary, incarnation: str, peers: PeerClient | None
    ) -> None:
        self._thread = thread
        self._grammars = grammars
        self._incarnation = incarnation
        self._peers = peers
        self._tickets: dict[int, _Ticket] = {}
        self._media: WeakValueDictionary[int, RequestMedia] = WeakValueDictionary()  # while any choice has it
        self._preparing: set[asyncio.Task[None]] = set()  # for requests that wait for their grammars or peers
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
        commands = [command for request in message.add for command in self._open(request)]
        for item in message.pixels:
            if media := self._media.get(item.request_id):
                media.receive(item.index, item.pixels)
        self._thread.send([*commands, *self._cancel(message.cancel)])
        self._post()

    def _open(self, request: WorkerRequest) -> Sequence[Request | Cancel]:
        """What to tell the engine now."""
        if request.prefill_lease_id:
            codec.keep_only_prompt(request)
        wire_ids = [request.id, *(fork.id for fork in request.forks)]
        if len(set(wire_ids) - self._tickets.keys()) < len(wire_ids):
            # Its RequestEnd would be taken for the first one's, so both end.
            self._fail(set(wire_ids), grpc.StatusCode.ALREADY_EXISTS, "id is already in use")
            return self._cancel(wire_ids)
        if len(self._tickets) + len(wire_ids) > MAX_REQUESTS_PER_CALL:
            reason = f"the worker's queue is full: it takes {MAX_REQUESTS_PER_CALL} requests from a gateway"
            self._fail(wire_ids, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
            return ()
        context = RequestContext.checked(request.client_request_id, request.traceparent)
        loop, request_id = asyncio.get_running_loop(), request.id
        try:
            media = RequestMedia(request.media, lambda it: loop.call_soon_threadsafe(self._ask_for, request_id, it))
            tickets = [_Ticket(self, wire_id, context, media) for wire_id in wire_ids]
            decoded = codec.decode_request(request, tickets, media.items)
        except ValueError as error:
            self._fail(wire_ids, grpc.StatusCode.INVALID_ARGUMENT, str(error))
            return ()
        self._media[request.id] = media
        for ticket, choice in zip(tickets, (decoded, *decoded.forks), strict=True):
            self._tickets[ticket.wire_id] = ticket
            if tracing.is_sampled(context.traceparent):
                lengths = np.size(choice.prompt_ids), np.size(choice.generated_ids)
                ticket.spans = RequestSpans(context.traceparent, self._incarnation, *lengths)
        grammar = request.grammar if request.HasField("grammar") else None
        peer = request.kv_source if self._peers and request.HasField("kv_source") else None
        if grammar is None and peer is None:
            return [decoded]
        self._preparing.add(task := asyncio.create_task(self._add_later(tickets, decoded, grammar, peer)))
        task.add_done_callback(self._preparing.remove)
        return ()

    async def _add_later(
        self, tickets: list[_Ticket], request: Request, message: Grammar | None, peer: KvSource | None
    ) -> None:
        """Once its grammar is compiled, and its peer has described itself."""
        try:
            grammar = None if message is None else await self._grammars.get(codec.decode_grammar(message))
        except GrammarError as error:
            deliver([Refusal(ticket, str(error)) for ticket in tickets])
        except Exception:  # whatever it is, the request must end
            with request_context.bound(tickets[0].context):
                logger.exception("compiling a grammar failed")
            for ticket in filter(self._is_open, tickets):
                self._fail([ticket.wire_id], grpc.StatusCode.INTERNAL, _COMPILER_FAILED)
                self._close(ticket, FinishReason.SAMPLING_FAILED.value)
            self._post()
        else:
            source = await self._peers.connect(peer, request, tickets[0].context) if self._peers and peer else None
            choices = zip(tickets, (request, *request.forks), strict=True)
            left = [
                replace(it, params=replace(it.params, grammar=grammar), source=source)
                for key, it in choices
                if self._is_open(key)
            ]
            if source and not left:
                source.release()
            self._thread.send([replace(first, forks=left[1:]) for first in left[:1]])

    def _ask_for(self, request_id: int, index: int) -> None:
        self._message.wanted_pixels.add(request_id=request_id, index=index)
        self._post()

    def _fail(self, wire_ids: Iterable[int], status: grpc.StatusCode, reason: str) -> None:
        for wire_id in wire_ids:
            codec.encode_failure(self._message, wire_id, status, reason)

    def _is_open(self, ticket: _Ticket) -> bool:
        return self._tickets.get(ticket.wire_id) is ticket

    def _note(self, ticket: _Ticket, event: Output | Refusal) -> None:
        if not self._is_open(ticket):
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
        if self._message.ListFields():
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
        self._thread.send([*self._cancel(list(self._tickets))])
        for task in self._preparing:
            task.cancel()

    def _cancel(self, wire_ids: Iterable[int]) -> list[Cancel]:
        tickets = [self._tickets[it] for it in dict.fromkeys(wire_ids) if it in self._tickets]
        for ticket in tickets:
            self._close(ticket, "cancelled")
        return [Cancel(ticket) for ticket in tickets]

    def _close(self, ticket: _Ticket, ending: str) -> None:
        del self._tickets[ticket.wire_id]
        if ticket.spans:
            ticket.spans.end(ending, ticket.num_tokens, ticket.last_output)
        ticket.last_output = None  # it points back at the ticket, and both would wait for the collector
