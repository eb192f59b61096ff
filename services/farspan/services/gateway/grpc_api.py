"""The gRPC front end: the public Inference service."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

import grpc

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1 import inference_pb2_grpc
from farspan.rpc.errors import report_errors
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.keep_alive import KeepAliveWriter
from farspan.services.gateway.telemetry.request_span import RootSpan, caller_context, root_span

SERVICE_NAME = "farspan.v1.Inference"
_OPERATIONS = {"Chat": "chat", "Generate": "text_completion", "Tokenize": "tokenize_request"}  # as traces name them

Context = grpc.aio.ServicerContext[Any, Any]


class InferenceServicer(inference_pb2_grpc.InferenceServicer):
    # The streaming handlers write instead of yielding, since gRPC may close a generator long after its call was
    # cancelled. The type stubs allow only generators.

    def __init__(self, pipeline: Pipeline, keep_alive_s: float) -> None:
        self._pipeline = pipeline
        self._keep_alive_s = keep_alive_s

    async def Chat(self, request: pb.ChatRequest, context: Context) -> None:  # type: ignore[override]
        await self._stream(request, context, "Chat")

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        await self._stream(request, context, "Generate")

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with report_errors(context):
            with self._pipeline.calls.open(), _root_span(context, "Tokenize"):
                return await self._pipeline.tokenize(request)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with report_errors(context):
            with self._pipeline.calls.open():
                return await self._pipeline.detokenize(request)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.ModelInfo:
        async with report_errors(context):
            return self._pipeline.model_info()

    async def _stream(self, request: pb.ChatRequest | pb.GenerateRequest, context: Context, method: str) -> None:
        async def write(reply: pb.Reply) -> None:
            with call.waiting(lambda error: interruption.reschedule(0)):
                await context.write(reply)

        async with report_errors(context):
            try:
                async with asyncio.timeout(None) as interruption:
                    with self._pipeline.calls.open() as call, _root_span(context, method) as span:
                        await self._generate(request, span, write)
            except TimeoutError:
                if call.error is None:
                    raise
                context.set_code(call.error.status)  # `abort` would keep the request until the client reads on
                context.set_details(call.error.message)

    async def _generate(
        self, request: pb.ChatRequest | pb.GenerateRequest, span: RootSpan, write: Callable[[pb.Reply], Awaitable[None]]
    ) -> None:
        with span.track(await self._pipeline.start(request), is_stream=True) as generation:
            await write(generation.header)
            async with KeepAliveWriter(write, pb.Reply, self._keep_alive_s) as stream:
                reply = await generation.read()
                while not generation.is_over:
                    await stream.write(reply)
                    reply = await generation.read()
            await write(reply)  # nothing follows the usage


def _root_span(context: Context, method: str) -> AbstractContextManager[RootSpan]:
    headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
    transport = {"rpc.system.name": "grpc", "rpc.method": f"{SERVICE_NAME}/{method}"}
    return root_span(_OPERATIONS[method], caller_context(headers), headers, transport)
