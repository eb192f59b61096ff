"""The four real services over real gRPC, in one process. Only the worker's engine is fake: it follows a script."""

import asyncio
import math
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import aiohttp

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.kv_store.block_pool import BlockPool
from farspan.model_worker.engine.admission import new_sequence
from farspan.model_worker.engine.core import check_stop
from farspan.model_worker.engine.request import EngineInfo, FinishReason, Output, Request, SpeculationCounts, Timings
from farspan.model_worker.multimodal.item import RemotePixels
from farspan.model_worker.runner.outputs import TokenLogprobs
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.kv_cache_manager import KVCacheManager
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.scheduling.sequence import Sequence
from farspan.model_worker.server.service import WorkerServicer
from farspan.parser_service.server.service import ParserServicer
from farspan.protos.v1 import parser_pb2_grpc, preprocessor_pb2_grpc, worker_pb2, worker_pb2_grpc
from farspan.rpc.server import Server
from farspan.services.client import AsyncClient
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.service import Gateway
from farspan.services.preprocessor.service import PreprocessorServicer

FAIL = "fail"  # in a script: sampling fails here, as with NaN logits
HANG = "hang"  # in a script: the request makes no more progress
PAUSE = "pause"  # in a script: the request waits here while its worker is paused


async def until(condition):
    async with asyncio.timeout(60):  # only so that a failing test ends
        while not condition():
            await asyncio.sleep(0.005)


class ScriptedWorker:
    """A test's controls for one worker, and the record of what it was sent. Both outlast the worker's restarts.

    Every request is answered with `script`, which may be a function of the `WorkerRequest`. The script's end counts as
    a length limit. Token t has logprob -t, and its k-th alternative is token k at minus infinity.
    A prefill-only request ends at its script's first token. No block is computed or moved.
    """

    def __init__(self, vocab_size, max_model_len):
        # Read at each start.
        self.info = worker_pb2.WorkerInfo(model_identity="script", vocab_size=vocab_size, max_model_len=max_model_len)
        self.script = [HANG]
        self.tokens_per_step = 1
        self.num_drafts_per_step = 0
        self.num_cached_tokens = self.num_matched_tokens = 0
        self.state = worker_pb2.WORKER_STATE_SERVING  # what its heartbeats say
        self.is_silent = False  # it sends no heartbeats
        self.is_paused = False
        self.has_crashed = False  # it makes no steps
        self.compiles_grammars = True  # or else compiling hangs
        self.requests = []
        self.num_received_bytes = 0
        self.encodes_media = False  # it asks for all the pixels that it lacks, and waits for them
        self.encoded = []  # their pixels, item by item
        self.grammars = []
        self.running = {}
        self.num_steps = 0  # those with output
        self.ledger = None  # what it tells the prefix index
        self._thread = None

    def register(self, server):
        """Start a new service and engine, as a restarted process has."""
        servicer = _RecordingServicer(self)
        worker_pb2_grpc.add_WorkerServicer_to_server(servicer, server)
        self._thread, self.ledger = servicer.thread, servicer.ledger
        self._thread.start()

    async def stop(self):
        await asyncio.to_thread(self._thread.stop, 60)
        self.running = {}

    def resume(self):
        self.is_paused = False
        self._thread.send([])  # wakes an idle engine


class _RecordingServicer(WorkerServicer):
    """The worker's service, with a record of its calls, and with heartbeats and grammars under the test's control."""

    def __init__(self, worker):
        self._worker, self._scripted_engine = worker, _ScriptedEngine(worker)
        grammars = SimpleNamespace(get=lambda *source: until(lambda: worker.compiles_grammars))
        super().__init__(self._scripted_engine, grammars, asyncio.Event(), worker.info.vocabulary_id)
        self.info.MergeFrom(worker.info)
        self._prefill_ids = set()

    async def CompileGrammar(self, request, context):
        self._worker.grammars.append(request)
        return await super().CompileGrammar(request, context)

    async def Watch(self, request, context):
        async def write(heartbeat):
            if not self._worker.is_silent:
                heartbeat.state = self._worker.state
                await context.write(heartbeat)

        await super().Watch(request, SimpleNamespace(write=write))

    async def Run(self, request_iterator, context):
        async def write(output):
            if self._prefill_ids.intersection(output.request_ids):
                assert self._prefill_ids.issuperset(output.request_ids)
                output = worker_pb2.WorkerOutput(ends=output.ends, wanted_pixels=output.wanted_pixels)
            await context.write(output)

        filtered = SimpleNamespace(
            write=write, abort=context.abort, send_initial_metadata=context.send_initial_metadata
        )
        await super().Run(self._recorded(request_iterator), filtered)

    async def _recorded(self, messages):
        async for message in messages:
            self._worker.num_received_bytes += message.ByteSize()
            for request in (choice for added in message.add for choice in _choices_of(added)):
                self._worker.requests.append(copy(request))
                script = self._worker.script(request) if callable(self._worker.script) else self._worker.script
                self._scripted_engine.scripts[request.prompt_token_ids, request.sampling.seed] = list(script)
            self._prefill_ids.update(added.id for added in message.add if added.prefill_lease_id)
            yield message


def _choices_of(request):
    """A request for each choice, as if it had come alone."""
    yield request
    for fork in request.forks:
        choice = copy(request)
        choice.id, choice.sampling.seed, choice.generated_token_ids = fork.id, fork.seed, fork.generated_token_ids
        choice.sampling.ClearField("num_prompt_logprobs")
        yield choice


@dataclass
class _RunningRequest:
    request: Request
    sequence: Sequence
    script: list  # without its PAUSE
    pause_at: int | None
    timings: Timings
    speculation: SpeculationCounts
    num_encoded: int = 0

    @property
    def num_generated(self):
        return len(self.sequence.token_ids) - self.sequence.num_prompt_tokens


class _ScriptedEngine:
    """An engine that takes tokens from scripts. The real engine's code checks a request, and decides when it ends."""

    def __init__(self, worker):
        info = worker.info
        self.info = EngineInfo(info.model_identity, "", "", "", info.vocab_size, info.max_model_len)
        self.info = replace(self.info, accepts_media=info.accepts_media, arithmetic=info.arithmetic)
        self.scheduler = Scheduler(KVCacheManager(BlockPool(1)), StepBudget(1), 1)  # only for its load
        self.speculation_counts = SpeculationCounts()
        self.num_waiting = 0
        self.scripts = {}  # by packed prompt and seed, which decide a model's reply too
        self._worker = worker
        self._running = worker.running = {}

    @property
    def has_work(self):
        return any(map(self._can_advance, self._running.values()))

    def add(self, request):
        for choice in (request, *request.forks):
            self._add(choice)

    def _add(self, request):
        script = self.scripts[request.prompt_ids.tobytes(), request.params.seed]
        pause_at = script.index(PAUSE) if PAUSE in script else None
        script = [token for token in script if token != PAUSE]
        sequence = new_sequence(replace(request, media=()), self.info, None)
        sequence.max_len = min(sequence.max_len, sequence.num_prompt_tokens + len(script))
        timings = Timings(*[time.time_ns()] * 3)
        self._running[request.id] = _RunningRequest(request, sequence, script, pause_at, timings, SpeculationCounts())

    def cancel(self, request_id):
        self._running.pop(request_id, None)

    def step(self):
        ready = list(filter(self._can_advance, self._running.values()))
        outputs = [*filter(None, map(_score_prompt, ready)), *map(self._advance, ready)]
        self.scheduler.running = [running.sequence for running in self._running.values()]
        self._worker.num_steps += bool(outputs)
        return outputs

    def _can_advance(self, running):
        if self._worker.encodes_media and not self._encode(running):
            return False
        is_paused = self._worker.is_paused and running.num_generated == running.pause_at
        return not (self._worker.has_crashed or is_paused or running.script[running.num_generated] == HANG)

    def _encode(self, running):
        for item in running.request.media[running.num_encoded :]:
            if isinstance(pixels := item.pixels, RemotePixels):
                pixels.request()
                if (pixels := pixels.array) is None:
                    return False
            self._worker.encoded.append(pixels.tobytes())
            running.num_encoded += 1
        return True

    def _advance(self, running):
        worker, params, token_ids, reason = self._worker, running.request.params, [], None
        while not reason and len(token_ids) < worker.tokens_per_step and self._can_advance(running):
            if (token := running.script[running.num_generated]) == FAIL:
                reason = FinishReason.SAMPLING_FAILED
            else:
                reason = check_stop(running.sequence, params, [token])
                running.sequence.token_ids.append(token)
                token_ids.append(token)
        if reason:
            del self._running[running.request.id]
        if token_ids and worker.num_drafts_per_step:
            running.speculation.add(worker.num_drafts_per_step, len(token_ids) - 1)
        return Output(
            running.request.id,
            token_ids,
            logprobs=[] if params.num_logprobs is None else _logprobs(token_ids, params.num_logprobs),
            finish_reason=reason,
            num_cached_tokens=worker.num_cached_tokens,
            num_matched_tokens=worker.num_matched_tokens,
            num_draft_tokens=running.speculation.num_draft_tokens,
            num_accepted_tokens=running.speculation.num_accepted_tokens,
            timings=running.timings,
        )


def _logprobs(token_ids, num_top):
    return [TokenLogprobs(-token, list(range(num_top)), [-math.inf] * num_top, token + 1) for token in token_ids]


def _score_prompt(running):
    sequence = running.sequence
    token_ids, sequence.unscored = [sequence.token_ids[at + 1] for at in sequence.unscored], range(0)
    return token_ids and Output(running.request.id, prompt_logprobs=_logprobs(token_ids, sequence.num_top_logprobs))


class Stack:
    """The services are "parser", "preprocessor", "worker", and with more workers "worker1" and so on."""

    def __init__(self, folder, sockets, workers):
        self.workers = {f"worker{number or ''}": worker for number, worker in enumerate(workers)}
        self.worker = workers[0]
        self._sockets = sockets
        self._servers = {}
        self._registers = {name: worker.register for name, worker in self.workers.items()}
        self.load("parser", folder)
        self.load("preprocessor", folder)
        self.names = list(self._registers)
        self.gateway = self.client = self.http = None

    def load(self, name, folder):
        """Give the parser or the preprocessor a new servicer, with empty caches, for its next start."""
        if name == "parser":
            add, servicer = parser_pb2_grpc.add_ParserServicer_to_server, ParserServicer(Vocabulary.load(folder))
        else:
            add, servicer = preprocessor_pb2_grpc.add_PreprocessorServicer_to_server, PreprocessorServicer(str(folder))
        self._registers[name] = partial(add, servicer)

    def address(self, name):
        return f"unix:{self._sockets}/{name}"

    def config(self, **settings):
        defaults = {
            "worker_addresses": tuple(map(self.address, self.workers)),
            "preprocessor_address": self.address("preprocessor"),
            "parser_address": self.address("parser"),
            "served_model_name": "tiny",
            "shutdown_timeout_s": 0,
        }
        return GatewayConfig(host="127.0.0.1", port=0, grpc_port=0, **defaults | settings)

    async def start(self, name):
        service = f"farspan.v1.{name.rstrip('0123456789').title()}"
        self._servers[name] = Server(self.address(name), service, self._registers[name])
        await self._servers[name].start()

    async def stop(self, name):
        """Stop a service at once, with no drain, as if it had been killed."""
        await self._servers[name].stop()
        if name in self.workers:
            await self.workers[name].stop()

    async def ready(self, num_workers=1):
        await until(lambda: self.gateway.pipeline.is_ready and len(self.gateway.pipeline.workers) >= num_workers)


@asynccontextmanager
async def scripted_stack(
    folder, vocab_size=400, max_model_len=4096, num_workers=1, has_tower=False, infos=(), **gateway_settings
):
    """`infos` has fields of `WorkerInfo` for the first workers."""
    async with AsyncExitStack() as exits:
        sockets = exits.enter_context(tempfile.TemporaryDirectory())
        stack = Stack(folder, sockets, [ScriptedWorker(vocab_size, max_model_len) for _ in range(num_workers)])
        for worker in stack.workers.values():
            worker.info.accepts_media = has_tower
        for worker, fields in zip(stack.workers.values(), infos, strict=False):
            worker.info.MergeFrom(worker_pb2.WorkerInfo(**fields))
        for name in stack.names:
            await stack.start(name)
            exits.push_async_callback(stack.stop, name)
        stack.gateway = await exits.enter_async_context(Gateway(stack.config(**gateway_settings)))
        await stack.ready(num_workers)
        stack.client = await exits.enter_async_context(AsyncClient(stack.gateway.grpc_address, timeout_s=120))
        stack.http = await exits.enter_async_context(aiohttp.ClientSession(stack.gateway.http_url))
        yield stack
