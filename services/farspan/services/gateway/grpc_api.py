"""The gRPC front end: the public Inference service."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any

import grpc

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1 import inference_pb2_grpc
from farspan.rpc.errors import OnError, RequestError, report_errors
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.keep_alive import KeepAliveWriter
from farspan.services.gateway.telemetry.request_errors import OTHER_ROUTE, RequestErrors
from farspan.services.gateway.telemetry.request_span import RootSpan, caller_context, root_span

SERVICE_NAME = "farspan.v1.Inference"
_OPERATIONS = {"Chat": "chat", "Generate": "text_completion", "Tokenize": "tokenize_request"}  # as traces name them
_ROUTES = {f"/{SERVICE_NAME}/{method.name}" for method in pb.DESCRIPTOR.services_by_name["Inference"].methods}

Context = grpc.aio.ServicerContext[Any, Any]


class InferenceServicer(inference_pb2_grpc.InferenceServicer):
    # The streaming handlers write instead of yielding, since gRPC may close a generator long after its call was
    # cancelled. The type stubs allow only generators.

    def __init__(self, pipeline: Pipeline, keep_alive_s: float, on_error: OnError) -> None:
        self._on_error = on_error
        self._pipeline = pipeline
        self._keep_alive_s = keep_alive_s

    async def Chat(self, request: pb.ChatRequest, context: Context) -> None:  # type: ignore[override]
        await self._stream(request, context, "Chat")

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        await self._stream(request, context, "Generate")

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._reporting(context, "Tokenize"):
            with self._pipeline.calls.open(), _root_span(context, "Tokenize"):
                return await self._pipeline.tokenize(request)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._reporting(context, "Detokenize"):
            with self._pipeline.calls.open():
                return await self._pipeline.detokenize(request)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.ModelInfo:
        async with self._reporting(context, "GetModelInfo"):
            return self._pipeline.model_info()

    def _reporting(self, context: Context, method: str) -> AbstractAsyncContextManager[None]:
        return report_errors(context, partial(self._on_error, f"/{SERVICE_NAME}/{method}"))

    async def _stream(self, request: pb.ChatRequest | pb.GenerateRequest, context: Context, method: str) -> None:
        async def write(reply: pb.Reply) -> None:
            with call.waiting(lambda error: interruption.reschedule(0)):
                await context.write(reply)

        async with self._reporting(context, method):
            try:
                async with asyncio.timeout(None) as interruption:
                    with self._pipeline.calls.open() as call, _root_span(context, method) as span:
                        await self._generate(request, span, write)
            except TimeoutError:
                if call.error is None:
                    raise
                self._on_error(f"/{SERVICE_NAME}/{method}", call.error)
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


def record_error(errors: RequestErrors, method: str, error: RequestError) -> None:
    errors.record(method if method in _ROUTES else OTHER_ROUTE, error.status.name, error)


def _root_span(context: Context, method: str) -> AbstractContextManager[RootSpan]:
    headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
    transport = {"rpc.system.name": "grpc", "rpc.method": f"{SERVICE_NAME}/{method}"}
    return root_span(_OPERATIONS[method], caller_context(headers), headers, transport)
