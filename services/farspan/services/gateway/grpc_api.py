"""The public Inference service."""

from typing import Any

import grpc

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1 import inference_pb2_grpc
from farspan.rpc.errors import report_errors
from farspan.services.gateway.pipeline import Pipeline

SERVICE_NAME = "farspan.v1.Inference"

Context = grpc.aio.ServicerContext[Any, Any]


class InferenceServicer(inference_pb2_grpc.InferenceServicer):
    # The streaming handlers write instead of yielding, which the stubs do not know of: gRPC may close a generator long
    # after its call was cancelled.

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def Chat(self, request: pb.ChatRequest, context: Context) -> None:  # type: ignore[override]
        await self._stream(request, context)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        await self._stream(request, context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with report_errors(context):
            return await self._pipeline.tokenize(request)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.ModelInfo:
        async with report_errors(context):
            return self._pipeline.model_info()

    async def _stream(self, request: pb.ChatRequest | pb.GenerateRequest, context: Context) -> None:
        async with report_errors(context):
            with await self._pipeline.start(request) as generation:
                await context.write(generation.header)
                while not generation.is_over:
                    await context.write(await generation.read())
