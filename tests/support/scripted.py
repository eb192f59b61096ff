"""The real gateway, preprocessor and parser around a worker that follows a script, all over real gRPC."""

import asyncio
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
import grpc

from farspan.parser_service.service import ParserServicer
from farspan.protos.v1 import common_pb2, parser_pb2_grpc, preprocessor_pb2_grpc, worker_pb2, worker_pb2_grpc
from farspan.rpc.errors import failure
from farspan.rpc.serving import Server
from farspan.rpc.vocabulary import Vocabulary
from farspan.services.client import AsyncClient
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.service import Gateway
from farspan.services.preprocessor.service import PreprocessorServicer

FAIL = "fail"  # in a script: the request fails here
HANG = "hang"  # in a script: the request makes no more progress


async def until(condition):
    async with asyncio.timeout(60):  # only so that a failing test ends
        while not condition():
            await asyncio.sleep(0.005)


class ScriptedWorker(worker_pb2_grpc.WorkerServicer):
    """Answers every request with `script`. Token t has logprob -t, and its k-th rival is token k at minus infinity."""

    def __init__(self, vocab_size, max_model_len):
        self.info = worker_pb2.WorkerInfo(model_identity="script", vocab_size=vocab_size, max_model_len=max_model_len)
        self.script = [HANG]
        self.tokens_per_step = 1
        self.num_cached_tokens = 0
        self.requests = []
        self.grammars = []
        self.running = {}
        self.num_steps = 0

    async def GetInfo(self, request, context):
        return self.info

    async def CompileGrammar(self, request, context):
        self.grammars.append(request)
        return worker_pb2.CompileGrammarResponse()

    async def Run(self, inputs, context):
        news = asyncio.Event()
        stepper = asyncio.create_task(self._step_forever(context, news))
        try:
            async for message in inputs:
                for request in message.add:
                    self.requests.append(request)
                    self.running[request.id] = (request, self._play(request, list(self.script)))
                for request_id in message.cancel:
                    self.running.pop(request_id, None)
                news.set()
        finally:
            stepper.cancel()
            self.running.clear()

    async def _step_forever(self, context, news):
        while True:
            output = worker_pb2.WorkerOutput()
            for request, player in list(self.running.values()):
                output.MergeFrom(next(player))
                if output.ends and output.ends[-1].request_id == request.id:
                    del self.running[request.id]
            if output.ByteSize():
                self.num_steps += 1
                await context.write(output)
            else:
                news.clear()
                await news.wait()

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
            if new and sampling.HasField("num_logprobs"):
                rivals = list(range(sampling.num_logprobs)) * len(new)
                low = [-float("inf")] * len(rivals)
                done.logprobs.add(**ids, logprobs=[-token for token in new], top_token_ids=rivals, top_logprobs=low)
            return done

        for count, token in enumerate(script, 1):
            while token == HANG:
                yield step()
            if token == FAIL:
                output.ends.add(**ids, failure=failure(grpc.StatusCode.INTERNAL, "the logits were NaN"))
                break
            if count == 1:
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
    def __init__(self, folder, sockets, worker):
        self.worker = worker
        self._sockets = sockets
        self._servers = {}
        self._registers = {
            "worker": partial(worker_pb2_grpc.add_WorkerServicer_to_server, worker),
            "parser": partial(parser_pb2_grpc.add_ParserServicer_to_server, ParserServicer(Vocabulary.load(folder))),
            "preprocessor": partial(
                preprocessor_pb2_grpc.add_PreprocessorServicer_to_server, PreprocessorServicer(str(folder))
            ),
        }
        self.gateway = self.client = self.http = None

    def address(self, name):
        return f"unix:{self._sockets}/{name}"

    async def start(self, name):
        self._servers[name] = Server(self.address(name), f"farspan.v1.{name.title()}", self._registers[name])
        await self._servers[name].start()

    async def stop(self, name):
        await self._servers[name].stop()

    async def ready(self):
        await until(lambda: self.gateway.pipeline.is_ready)


@asynccontextmanager
async def scripted_stack(folder, vocab_size=400, max_model_len=4096, **gateway_settings):
    async with AsyncExitStack() as exits:
        sockets = exits.enter_context(tempfile.TemporaryDirectory())
        stack = Stack(folder, sockets, ScriptedWorker(vocab_size, max_model_len))
        names = ("worker", "preprocessor", "parser")
        for name in names:
            await stack.start(name)
            exits.push_async_callback(stack.stop, name)
        config = GatewayConfig(*map(stack.address, names), "127.0.0.1", 0, 0, "tiny", **gateway_settings)
        stack.gateway = await exits.enter_async_context(Gateway(config))
        await stack.ready()
        stack.client = await exits.enter_async_context(AsyncClient(stack.gateway.grpc_address, timeout_s=120))
        stack.http = await exits.enter_async_context(aiohttp.ClientSession(stack.gateway.http_url))
        yield stack
