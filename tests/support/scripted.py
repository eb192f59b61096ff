"""The real gateway, preprocessor and parser around a worker that follows a script, all over real gRPC."""

import asyncio
import secrets
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
import grpc

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.server.service import ParserServicer
from farspan.protos.v1 import common_pb2, parser_pb2_grpc, preprocessor_pb2_grpc, worker_pb2, worker_pb2_grpc
from farspan.rpc.errors import failure
from farspan.rpc.server import Server
from farspan.services.client import AsyncClient
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.service import Gateway
from farspan.services.preprocessor.service import PreprocessorServicer

FAIL = "fail"  # in a script: the request fails here
HANG = "hang"  # in a script: the request makes no more progress
PAUSE = "pause"  # in a script: the request waits here while its worker is paused


async def until(condition):
    async with asyncio.timeout(60):  # only so that a failing test ends
        while not condition():
            await asyncio.sleep(0.005)


class ScriptedWorker(worker_pb2_grpc.WorkerServicer):
    """Answers every request with `script`. Token t has logprob -t, and its k-th rival is token k at minus infinity.

    `script` may be a function of the request. A resumed request goes on after the tokens that it already has.
    """

    def __init__(self, vocab_size, max_model_len):
        self.info = worker_pb2.WorkerInfo(model_identity="script", vocab_size=vocab_size, max_model_len=max_model_len)
        self.info.incarnation = secrets.token_hex(8)
        self.state = worker_pb2.WORKER_STATE_SERVING
        self.is_silent = False  # it sends no heartbeats
        self.is_paused = False
        self.compiles_grammars = True  # or else it hangs
        self.has_crashed = False  # it makes no steps
        self._news = asyncio.Event()
        self.num_drafts_per_step = 0
        self.script = [HANG]
        self.tokens_per_step = 1
        self.num_cached_tokens = 0
        self.requests = []
        self.grammars = []
        self.running = {}
        self.num_steps = 0

    def resume(self):
        self.is_paused = False
        self._news.set()

    async def GetInfo(self, request, context):
        return self.info

    async def GetStats(self, request, context):
        return worker_pb2.WorkerStats(num_running=len(self.running))

    async def Watch(self, request, context):
        while True:
            if not self.is_silent:
                await context.write(worker_pb2.WorkerNews(state=self.state, stats=await self.GetStats(None, None)))
            await asyncio.sleep(0.1)

    async def CompileGrammar(self, request, context):
        self.grammars.append(request)
        await until(lambda: self.compiles_grammars)
        return worker_pb2.CompileGrammarResponse()

    async def Run(self, inputs, context):
        stepper = asyncio.create_task(self._step_forever(context))
        try:
            async for message in inputs:
                for request in message.add:
                    self.requests.append(request)
                    script = self.script(request) if callable(self.script) else self.script
                    self.running[request.id] = (request, self._play(request, list(script)))
                for request_id in message.cancel:
                    self.running.pop(request_id, None)
                self._news.set()
        finally:
            stepper.cancel()
            self.running.clear()

    async def _step_forever(self, context):
        while True:
            output = worker_pb2.WorkerOutput()
            for request, player in list(self.running.values()):
                output.MergeFrom(next(player))
                if output.ends and output.ends[-1].request_id == request.id:
                    del self.running[request.id]
            if output.ByteSize() and not self.has_crashed:
                self.num_steps += 1
                await context.write(output)
            else:
                self._news.clear()
                await self._news.wait()

    def _play(self, request, script):
        sampling, ids = request.sampling, {"request_id": request.id}
        output, tokens = worker_pb2.WorkerOutput(), []

        def step():
            nonlocal output, tokens
            done, new = output, tokens
            output, tokens = worker_pb2.WorkerOutput(), []
            if new:
                done.MergeFrom(
                    worker_pb2.WorkerOutput(request_ids=[request.id], token_counts=[len(new)], token_ids=new)
                )
            if new and self.num_drafts_per_step:
                done.drafts.add(**ids, num_draft_tokens=self.num_drafts_per_step, num_accepted_tokens=len(new) - 1)
            if new and sampling.HasField("num_logprobs"):
                rivals = list(range(sampling.num_logprobs)) * len(new)
                low = [-float("inf")] * len(rivals)
                done.logprobs.add(**ids, logprobs=[-token for token in new], top_token_ids=rivals, top_logprobs=low)
            return done

        num_resumed = len(request.generated_token_ids) // 4
        pause = script.index(PAUSE) + 1 if PAUSE in script else None
        script = [token for token in script if token != PAUSE]
        for count, token in enumerate(script[num_resumed:], num_resumed + 1):
            while token == HANG or (count == pause and self.is_paused):
                yield step()
            if token == FAIL:
                output.ends.add(**ids, failure=failure(grpc.StatusCode.INTERNAL, "the logits were NaN"))
                break
            if count == num_resumed + 1:
                output.starts.add(**ids, num_cached_tokens=self.num_cached_tokens)
            tokens.append(token)
            if token in sampling.stop_token_ids:
                output.ends.add(**ids, finish_reason=common_pb2.FINISH_REASON_STOP)
                break
            if count == min(sampling.max_tokens, len(script)):
                output.ends.add(**ids, finish_reason=common_pb2.FINISH_REASON_LENGTH)
                break
            if len(tokens) == self.tokens_per_step:
                yield step()
        yield step()


class Stack:
    """The services are "parser", "preprocessor", "worker", and with more workers "worker1" and so on."""

    def __init__(self, folder, sockets, workers):
        self.workers = {f"worker{number or ''}": worker for number, worker in enumerate(workers)}
        self.worker = workers[0]
        self._sockets = sockets
        self._servers = {}
        self._registers = {
            **{name: partial(worker_pb2_grpc.add_WorkerServicer_to_server, it) for name, it in self.workers.items()},
            "parser": partial(parser_pb2_grpc.add_ParserServicer_to_server, ParserServicer(Vocabulary.load(folder))),
            "preprocessor": partial(
                preprocessor_pb2_grpc.add_PreprocessorServicer_to_server, PreprocessorServicer(str(folder))
            ),
        }
        self.names = list(self._registers)
        self.gateway = self.client = self.http = None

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
        await self._servers[name].stop()

    async def ready(self, num_workers=1):
        await until(lambda: self.gateway.pipeline.is_ready and len(self.gateway.pipeline.workers) >= num_workers)


@asynccontextmanager
async def scripted_stack(folder, vocab_size=400, max_model_len=4096, num_workers=1, **gateway_settings):
    async with AsyncExitStack() as exits:
        sockets = exits.enter_context(tempfile.TemporaryDirectory())
        stack = Stack(folder, sockets, [ScriptedWorker(vocab_size, max_model_len) for _ in range(num_workers)])
        for name in stack.names:
            await stack.start(name)
            exits.push_async_callback(stack.stop, name)
        stack.gateway = await exits.enter_async_context(Gateway(stack.config(**gateway_settings)))
        await stack.ready(num_workers)
        stack.client = await exits.enter_async_context(AsyncClient(stack.gateway.grpc_address, timeout_s=120))
        stack.http = await exits.enter_async_context(aiohttp.ClientSession(stack.gateway.http_url))
        yield stack
