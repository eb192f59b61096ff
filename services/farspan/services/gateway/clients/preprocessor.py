"""The connection to the preprocessor: a call for each request."""

import asyncio
from array import array
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import pairwise
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.protos.v1 import preprocessor_pb2 as pb
from farspan.protos.v1.inference_pb2 import DetokenizeRequest, DetokenizeResponse
from farspan.protos.v1.preprocessor_pb2_grpc import PreprocessorStub
from farspan.services.gateway.clients.base import MAX_TRIES, Link, Received, ServiceLost, unavailable
from farspan.services.gateway.config import GatewayConfig


class PreprocessorLink(Link):
    """The preprocessor's client. A call waits out a restart, and is retried if the service goes down during it."""

    name = "preprocessor"

    def __init__(self, config: GatewayConfig, on_change: Callable[[Link], None]) -> None:
        super().__init__(config.preprocessor_address, config.worker_timeout_s, on_change)
        self.info = pb.PreprocessorInfo()
        self._failover_timeout_s = config.failover_timeout_s
        self._token_bytes: list[bytes] | None = None
        self._fetching = asyncio.Lock()
        self._last_try = asyncio.Lock()

    async def prepare(self, request: bytes) -> pb.PreparedPrompt:
        """`request` is a serialized `PrepareRequest`."""
        return await self._call(lambda: self._prepare(request))

    async def read_pixels(self, request: pb.ReadPixelsRequest) -> bytes:
        return (await self._call(lambda: self._stub.ReadPixels(request))).pixels

    async def detokenize(self, request: DetokenizeRequest) -> DetokenizeResponse:
        return await self._call(lambda: self._stub.Detokenize(request))

    async def token_bytes(self) -> list[bytes]:
        """Each token's bytes, fetched when a request first asks for logprobs."""
        async with self._fetching:
            if self._token_bytes is None:
                vocabulary = await self._call(lambda: self._stub.GetVocabulary(pb.GetVocabularyRequest()))
                data, offsets = vocabulary.data, array("i", vocabulary.offsets)
                self._token_bytes = [data[start:end] for start, end in pairwise(offsets)]
            return self._token_bytes

    async def _call(self, begin: "Callable[[], grpc.aio.UnaryUnaryCall[Any, Received]]") -> Received:
        """Call with retries. Last tries run one at a time, so a request that crashes the service fails no other."""
        for tries_left in reversed(range(MAX_TRIES)):
            async with nullcontext() if tries_left else self._last_try:
                await self.wait_until_up(self._failover_timeout_s)
                with suppress(ServiceLost):
                    return await self._await_call(begin())
        raise unavailable(f"the preprocessor stopped {MAX_TRIES} times during the request")

    async def _session(self, tasks: asyncio.TaskGroup) -> None:
        self._stub = PreprocessorStub(self._channel)
        self._prepare: grpc.aio.UnaryUnaryMultiCallable[bytes, pb.PreparedPrompt] = self._channel.unary_unary(
            "/farspan.v1.Preprocessor/Prepare", response_deserializer=pb.PreparedPrompt.FromString
        )
        self.info = await self._stub.GetInfo(pb.GetPreprocessorInfoRequest())
        self._require_contract(self.info.contract_version)
        self._token_bytes = None
        tasks.create_task(self._poll_health())
        async for answer in health_pb2_grpc.HealthStub(self._channel).Watch(health_pb2.HealthCheckRequest()):
            self._set_up(answer.status == health_pb2.HealthCheckResponse.SERVING)
