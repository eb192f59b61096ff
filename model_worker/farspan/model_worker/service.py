"""The Worker gRPC service: one engine shared by every gateway that connects."""

import asyncio
import gc
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import grpc
import numpy as np
import torch

from farspan.kv_store.block_ledger import BlockLedger
from farspan.kv_store.redis_index import RedisPublisher, connection_pool
from farspan.model_worker import wire
from farspan.model_worker.config import WorkerConfig
from farspan.model_worker.engine import Engine
from farspan.model_worker.engine_thread import Cancel, EngineThread, Refusal
from farspan.model_worker.grammars.errors import GrammarError
from farspan.model_worker.grammars.library import GrammarLibrary
from farspan.model_worker.presence import Presence, reachable_address
from farspan.model_worker.request import Ending, Output, Request
from farspan.model_worker.serving_config import ServingConfig
from farspan.model_worker.spans import RequestSpans
from farspan.model_worker.startup import start_engine
from farspan.protos.v1 import worker_pb2, worker_pb2_grpc
from farspan.rpc import request_context, serving, tracing
from farspan.rpc.addresses import require_free
from farspan.rpc.errors import invalid, report_errors
from farspan.rpc.request_context import RequestContext

logger = logging.getLogger(__name__)

MAX_REQUESTS_PER_CALL = 16_384
MAX_UNREAD_MESSAGES = 65_536
_DRAIN_CHECK_S = 0.05
_FLUSH_S = 2.0  # for the last messages to leave


@dataclass(eq=False, slots=True)
class _Ticket:
    """A request's id inside the engine. Gateways choose their ids alone, and may use one again after cancelling."""

    call: "_Call"
    wire_id: int
    context: RequestContext
    spans: RequestSpans | None = None
    last_output: Output | None = None
    num_tokens: int = 0

    def close(self, ending: str) -> None:
        del self.call.tickets[self.wire_id]
        if self.spans:
            self.spans.end(ending, self.num_tokens, self.last_output)

    def cancel(self) -> Cancel:
        self.close("cancelled")
        return Cancel(self)


class _Call:
    """One gateway's Run stream."""

    def __init__(self) -> None:
        self.tickets: dict[int, _Ticket] = {}
        # None ends the call. A status ends it as a failure.
        self.outbox: asyncio.Queue[worker_pb2.WorkerOutput | tuple[grpc.StatusCode, str] | None] = asyncio.Queue()
        self.has_more_input = True

    def cancel_all(self) -> list[Request | Cancel]:
        return [ticket.cancel() for ticket in list(self.tickets.values())]


class WorkerServicer(worker_pb2_grpc.WorkerServicer):
    """Lives on the event loop. `stop` is set if the engine dies."""

    def __init__(self, engine: Engine, grammars: GrammarLibrary, stop: asyncio.Event) -> None:
        loop = asyncio.get_running_loop()

        def deliver(events: Sequence[Output | Refusal]) -> None:
            loop.call_soon_threadsafe(self._dispatch, events)

        def on_block_changes(changes: dict[bytes, int]) -> None:
            loop.call_soon_threadsafe(self.ledger.record, changes)

        def on_exit() -> None:
            self._engine_has_exited = True
            if not loop.is_closed():
                loop.call_soon_threadsafe(stop.set)

        self.info = worker_pb2.WorkerInfo(**asdict(engine.info), incarnation=secrets.token_hex(8))
        self.ledger = BlockLedger(max_evicted=2 * engine.scheduler.pool.num_pages)
        self._calls: set[_Call] = set()
        self._engine_has_exited = False
        self._grammars = grammars
        self._awaiting_grammars: set[asyncio.Task[None]] = set()
        self.thread = EngineThread(engine, deliver, on_block_changes, on_exit)
        self.presence = Presence(self.thread, self.ledger)

    async def drain(self, timeout_s: float, hurry: asyncio.Event) -> None:
        """Let the requests finish, those that are on their way here too, and then end every call."""
        if not self._engine_has_exited:  # or else gateways should take it for the crash that it is
            self.presence.begin_draining()
        deadline = asyncio.get_running_loop().time() + timeout_s
        while any(call.tickets for call in self._calls) and asyncio.get_running_loop().time() < deadline:
            if self._engine_has_exited or self.presence.is_stalled or hurry.is_set():
                break
            await asyncio.sleep(_DRAIN_CHECK_S)
        self.presence.close()
        last = (grpc.StatusCode.UNAVAILABLE, "the engine has died") if self._engine_has_exited else None
        for call in self._calls:
            call.outbox.put_nowait(last)  # a failure could overtake the messages before it

    async def GetInfo(self, request: worker_pb2.GetWorkerInfoRequest, context: Any) -> worker_pb2.WorkerInfo:
        return self.info

    async def GetStats(self, request: worker_pb2.GetWorkerStatsRequest, context: Any) -> worker_pb2.WorkerStats:
        return self.presence.stats()

    async def Watch(self, request: worker_pb2.WatchWorkerRequest, context: Any) -> None:  # type: ignore[override]
        await self.presence.report(context.write, request.blocks)

    async def CompileGrammar(self, request: worker_pb2.Grammar, context: Any) -> worker_pb2.CompileGrammarResponse:
        async with report_errors(context):
            try:
                await self._grammars.get(request.format_json, request.marker_token_ids)
            except GrammarError as error:
                raise invalid(error.source, error.problem) from None
            return worker_pb2.CompileGrammarResponse()

    async def Run(
        self, request_iterator: AsyncIterator[worker_pb2.WorkerInput], context: Any
    ) -> AsyncIterator[worker_pb2.WorkerOutput]:
        call = _Call()
        self._calls.add(call)
        reader = asyncio.create_task(self._read(call, request_iterator))
        try:
            await context.send_initial_metadata(())
            while (item := await call.outbox.get()) is not None:
                if isinstance(item, tuple):
                    await context.abort(*item)
                else:
                    yield item
        finally:
            reader.cancel()
            self._calls.remove(call)
            self.thread.send(call.cancel_all())

    async def _read(self, call: _Call, inputs: AsyncIterator[worker_pb2.WorkerInput]) -> None:
        try:
            async for message in inputs:
                self._accept(call, message)
        except Exception as error:
            self._abort(call, grpc.StatusCode.INVALID_ARGUMENT, f"cannot read a WorkerInput: {error}")
        call.has_more_input = False
        self._post(call, worker_pb2.WorkerOutput())

    def _accept(self, call: _Call, message: worker_pb2.WorkerInput) -> None:
        commands: list[Request | Cancel] = []
        refusals = worker_pb2.WorkerOutput()
        for request in message.add:
            if request.id in call.tickets:  # Its RequestEnd would be taken for the first one's, so both end.
                commands.append(call.tickets[request.id].cancel())
                wire.encode_failure(refusals, request.id, grpc.StatusCode.ALREADY_EXISTS, "id is already in use")
                continue
            if len(call.tickets) >= MAX_REQUESTS_PER_CALL:
                reason = f"the worker's queue is full: it takes {MAX_REQUESTS_PER_CALL} requests from a gateway"
                wire.encode_failure(refusals, request.id, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
                continue
            ticket = _Ticket(call, request.id, RequestContext.checked(request.client_request_id, request.traceparent))
            try:
                decoded = wire.decode_request(request, ticket)
            except ValueError as error:
                wire.encode_failure(refusals, request.id, grpc.StatusCode.INVALID_ARGUMENT, str(error))
                continue
            call.tickets[request.id] = ticket
            if tracing.is_sampled(parent := ticket.context.traceparent):
                lengths = np.size(decoded.prompt_ids), np.size(decoded.generated_ids)
                ticket.spans = RequestSpans(parent, self.info.incarnation, *lengths)
            if request.HasField("grammar"):
                task = asyncio.create_task(self._add_with_grammar(ticket, decoded, request.grammar))
                self._awaiting_grammars.add(task)
                task.add_done_callback(self._awaiting_grammars.discard)
            else:
                commands.append(decoded)
        commands += [call.tickets[wire_id].cancel() for wire_id in message.cancel if wire_id in call.tickets]
        self.thread.send(commands)
        self._post(call, refusals)

    async def _add_with_grammar(self, ticket: _Ticket, request: Request, source: worker_pb2.Grammar) -> None:
        try:
            grammar = await self._grammars.get(source.format_json, source.marker_token_ids)
        except Exception as error:  # whatever it is, the request must end
            if not isinstance(error, GrammarError):
                with request_context.bound(ticket.context):
                    logger.exception("compiling a grammar failed")
            self._dispatch([Refusal(ticket, str(error))])
            return
        if ticket.call.tickets.get(ticket.wire_id) is ticket:
            self.thread.send([replace(request, params=replace(request.params, grammar=grammar))])

    def _dispatch(self, events: Sequence[Output | Refusal]) -> None:
        """Send one step's events, in one message to each gateway that has any."""
        messages: dict[_Call, worker_pb2.WorkerOutput] = {}
        for event in events:
            ticket = event.request_id
            assert isinstance(ticket, _Ticket)
            call = ticket.call
            if call.tickets.get(ticket.wire_id) is not ticket:
                continue  # cancelled meanwhile
            if call not in messages:
                messages[call] = worker_pb2.WorkerOutput()
            if isinstance(event, Refusal):
                wire.encode_failure(messages[call], ticket.wire_id, grpc.StatusCode.INVALID_ARGUMENT, event.reason)
                ticket.close("refused")
                continue
            wire.encode_output(messages[call], ticket.wire_id, event, ticket.last_output)
            if ticket.spans and ticket.last_output is None:
                ticket.spans.first_output(event)
            ticket.last_output = event
            ticket.num_tokens += len(event.token_ids)
            if event.ending is Ending.FAILED:
                with request_context.bound(ticket.context):
                    logger.warning("no token could be drawn for a request")
            if event.ending is not None:
                ticket.close(event.ending.name.lower())
        for call, message in messages.items():
            self._post(call, message)

    def _post(self, call: _Call, message: worker_pb2.WorkerOutput) -> None:
        if message.request_ids or message.ends:
            call.outbox.put_nowait(message)
        if call.outbox.qsize() > MAX_UNREAD_MESSAGES:
            self._abort(call, grpc.StatusCode.RESOURCE_EXHAUSTED, f"over {MAX_UNREAD_MESSAGES} messages went unread")
        elif not call.has_more_input and not call.tickets:
            call.outbox.put_nowait(None)

    def _abort(self, call: _Call, status: grpc.StatusCode, reason: str) -> None:
        self.thread.send(call.cancel_all())
        while not call.outbox.empty():
            call.outbox.get_nowait()
        call.outbox.put_nowait((status, reason))


async def serve_engine(
    engine: Engine,
    grammars: GrammarLibrary,
    listen_address: str,
    stop: asyncio.Event | None = None,
    settings: ServingConfig | None = None,
) -> None:
    """Serve until `stop` is set, which by default is at a signal, and then drain. Raises what kills the engine."""
    if stop is None:
        stop = asyncio.Event()
        hurry = serving.hurry_on_interrupt(stop)
    else:
        hurry = asyncio.Event()
    settings = settings or ServingConfig()
    servicer = WorkerServicer(engine, grammars, stop)
    register = partial(worker_pb2_grpc.add_WorkerServicer_to_server, servicer)
    server = serving.Server(listen_address, "farspan.v1.Worker", register)
    publisher = RedisPublisher(settings.redis_url) if settings.redis_url else None
    address = publisher and (settings.advertise_address or reachable_address(listen_address, server.port))

    servicer.thread.start()
    tasks = [asyncio.create_task(servicer.presence.watch_engine(settings.step_timeout_s, server.set_serving))]
    try:
        await server.start()
        if publisher and address:
            tasks.append(asyncio.create_task(publisher.run(servicer.info.incarnation, address, servicer.ledger)))
        await stop.wait()
        await server.set_serving(False)
        await servicer.drain(settings.shutdown_timeout_s, hurry)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(server.stop(_FLUSH_S), *tasks, return_exceptions=True)
        await asyncio.to_thread(servicer.thread.stop, 0 if servicer.presence.is_stalled else settings.step_timeout_s)


def run_worker(config: WorkerConfig, listen_address: str, settings: ServingConfig | None = None) -> None:
    """Load the model, then serve it until the process is told to stop. Raises `StartupError`."""
    require_free(listen_address)
    if settings and settings.redis_url:
        connection_pool(settings.redis_url)  # refuses a bad URL before the model is loaded
    torch.set_num_threads(1)  # the kernels have threads of their own, and torch's would spin against them
    engine = start_engine(config)
    gc.freeze()  # or each full collection walks all of torch's and Numba's objects in the middle of a step
    grammars = GrammarLibrary(config.tokenizer or config.model, engine.info.vocab_size)
    serving.run(serve_engine(engine, grammars, listen_address, settings=settings))
