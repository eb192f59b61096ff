"""The Worker gRPC service: one engine shared by every gateway that connects."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import grpc
import torch

from farspan.model_worker import wire
from farspan.model_worker.config import WorkerConfig
from farspan.model_worker.engine import Engine
from farspan.model_worker.engine_thread import Cancel, EngineThread, Refusal
from farspan.model_worker.grammars.errors import GrammarError
from farspan.model_worker.grammars.library import GrammarLibrary
from farspan.model_worker.request import Output, Request
from farspan.model_worker.startup import start_engine
from farspan.protos.v1 import worker_pb2, worker_pb2_grpc
from farspan.rpc import serving
from farspan.rpc.addresses import require_free
from farspan.rpc.errors import invalid, report_errors

logger = logging.getLogger(__name__)

MAX_REQUESTS_PER_CALL = 16_384
MAX_UNREAD_MESSAGES = 65_536


@dataclass(eq=False, slots=True)
class _Ticket:
    """A request's id inside the engine. Gateways choose their ids alone, and may use one again after cancelling."""

    call: "_Call"
    wire_id: int
    has_started: bool = False


class _Call:
    """One gateway's Run stream."""

    def __init__(self) -> None:
        self.tickets: dict[int, _Ticket] = {}
        # None ends the call. A status ends it as a failure.
        self.outbox: asyncio.Queue[worker_pb2.WorkerOutput | tuple[grpc.StatusCode, str] | None] = asyncio.Queue()
        self.has_more_input = True

    def cancel_all(self) -> list[Request | Cancel]:
        tickets, self.tickets = self.tickets, {}
        return [Cancel(ticket) for ticket in tickets.values()]


class WorkerServicer(worker_pb2_grpc.WorkerServicer):
    """Lives on the event loop. `stop` is set if the engine dies."""

    def __init__(self, engine: Engine, grammars: GrammarLibrary, stop: asyncio.Event) -> None:
        loop = asyncio.get_running_loop()

        def deliver(events: Sequence[Output | Refusal]) -> None:
            loop.call_soon_threadsafe(self._dispatch, events)

        def on_exit() -> None:
            loop.call_soon_threadsafe(stop.set)

        self._info = worker_pb2.WorkerInfo(**asdict(engine.info))
        self._grammars = grammars
        self._awaiting_grammars: set[asyncio.Task[None]] = set()
        self.thread = EngineThread(engine, deliver, on_exit)

    async def GetInfo(self, request: worker_pb2.GetWorkerInfoRequest, context: Any) -> worker_pb2.WorkerInfo:
        return self._info

    async def GetStats(self, request: worker_pb2.GetWorkerStatsRequest, context: Any) -> worker_pb2.WorkerStats:
        return worker_pb2.WorkerStats(**asdict(self.thread.load))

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
                commands.append(Cancel(call.tickets.pop(request.id)))
                wire.encode_failure(refusals, request.id, grpc.StatusCode.ALREADY_EXISTS, "id is already in use")
                continue
            if len(call.tickets) >= MAX_REQUESTS_PER_CALL:
                reason = f"the worker's queue is full: it takes {MAX_REQUESTS_PER_CALL} requests from a gateway"
                wire.encode_failure(refusals, request.id, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
                continue
            ticket = _Ticket(call, request.id)
            try:
                decoded = wire.decode_request(request, ticket)
            except ValueError as error:
                wire.encode_failure(refusals, request.id, grpc.StatusCode.INVALID_ARGUMENT, str(error))
                continue
            call.tickets[request.id] = ticket
            if request.HasField("grammar"):
                task = asyncio.create_task(self._add_with_grammar(ticket, decoded, request.grammar))
                self._awaiting_grammars.add(task)
                task.add_done_callback(self._awaiting_grammars.discard)
            else:
                commands.append(decoded)
        commands += [Cancel(call.tickets.pop(wire_id)) for wire_id in message.cancel if wire_id in call.tickets]
        self.thread.send(commands)
        self._post(call, refusals)

    async def _add_with_grammar(self, ticket: _Ticket, request: Request, source: worker_pb2.Grammar) -> None:
        try:
            grammar = await self._grammars.get(source.format_json, source.marker_token_ids)
        except Exception as error:  # whatever it is, the request must end
            if not isinstance(error, GrammarError):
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
            else:
                wire.encode_output(messages[call], ticket.wire_id, event, is_first=not ticket.has_started)
                ticket.has_started = True
            if isinstance(event, Refusal) or event.ending is not None:
                del call.tickets[ticket.wire_id]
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
    engine: Engine, grammars: GrammarLibrary, listen_address: str, stop: asyncio.Event | None = None
) -> None:
    """Serve until `stop` is set, which by default is at SIGINT or SIGTERM. Raises what kills the engine."""
    stop = stop or serving.stop_on_signals()
    servicer = WorkerServicer(engine, grammars, stop)

    def register(server: grpc.aio.Server) -> None:
        worker_pb2_grpc.add_WorkerServicer_to_server(servicer, server)

    servicer.thread.start()
    try:
        await serving.serve(listen_address, "farspan.v1.Worker", register, stop)
    finally:
        servicer.thread.stop()


def run_worker(config: WorkerConfig, listen_address: str) -> None:
    """Load the model, then serve it until the process is told to stop. Raises `StartupError`."""
    require_free(listen_address)
    torch.set_num_threads(1)  # the kernels have threads of their own, and torch's would spin against them
    engine = start_engine(config)
    gc.freeze()  # or each full collection walks all of torch's and Numba's objects in the middle of a step
    grammars = GrammarLibrary(config.tokenizer or config.model, engine.info.vocab_size)
    serving.run(serve_engine(engine, grammars, listen_address))
