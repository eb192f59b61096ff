"""The gateway's connections to the inner services. Each notices when its peer goes away, and finds it again."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from struct import unpack
from typing import Generic, Protocol, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.protos.v1 import parser_pb2, preprocessor_pb2, worker_pb2
from farspan.protos.v1.parser_pb2_grpc import ParserStub
from farspan.protos.v1.preprocessor_pb2_grpc import PreprocessorStub
from farspan.protos.v1.worker_pb2_grpc import WorkerStub
from farspan.rpc.channels import open_channel
from farspan.rpc.errors import RequestError

logger = logging.getLogger(__name__)

_RETRY_DELAY_S = 0.2
_FULL_MESSAGE_BYTES = 1 << 20

Sent = TypeVar("Sent")
Received = TypeVar("Received")


def unavailable(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, message)


class LinkListener(Protocol):
    def link_changed(self, link: "Link") -> None: ...


class Link(ABC):
    name: str

    def __init__(self, address: str, listener: LinkListener) -> None:
        self.is_up = False
        self._address = address
        self._channel = open_channel(address)
        self._listener = listener

    async def maintain(self) -> None:
        """Stay connected until cancelled."""
        async with self._channel:
            while True:
                try:
                    await self._channel.channel_ready()
                    await self._session()
                except* grpc.RpcError as errors:
                    logger.debug("%s: %s", self.name, errors.exceptions[0])
                except* Exception:
                    logger.exception("the connection to the %s failed", self.name)
                if self.is_up:
                    logger.warning("lost the %s at %s", self.name, self._address)
                    self._set_up(False)
                await asyncio.sleep(_RETRY_DELAY_S)

    @abstractmethod
    async def _session(self) -> None:
        """Call `_set_up(True)` once the peer answers, and return or raise when it is gone."""

    def _set_up(self, is_up: bool) -> None:
        self.is_up = is_up
        self._listener.link_changed(self)

    def _translate(self, error: grpc.RpcError) -> RequestError:
        failure = RequestError.from_rpc(error)
        gone = failure.status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        return unavailable(f"the {self.name} is unavailable") if gone else failure


class Outbox(Generic[Sent]):
    """Whatever is added while a write is under way leaves together in the next message.

    It holds only what belongs to admitted requests, so the limits on those bound it.
    """

    def __init__(self, new_message: Callable[[], Sent]) -> None:
        self._new_message = new_message
        self._messages: deque[Sent] = deque()
        self._last_bytes = 0
        self._has_messages = asyncio.Event()

    def next_message(self, adding_bytes: int = 0) -> Sent:
        """The message to add to."""
        if not self._messages or self._last_bytes > _FULL_MESSAGE_BYTES:
            self._messages.append(self._new_message())
            self._last_bytes = 0
            self._has_messages.set()
        self._last_bytes += adding_bytes
        return self._messages[-1]

    async def exchange(
        self, call: "grpc.aio.StreamStreamCall[Sent, Received]", receive: Callable[[Received], None]
    ) -> None:
        """Send messages and hand over the peer's, until the call ends."""
        writer = asyncio.create_task(self._write(call))
        try:
            async for message in call:
                receive(message)
        finally:
            writer.cancel()
            call.cancel()

    def clear(self) -> None:
        self._messages.clear()

    async def _write(self, call: "grpc.aio.StreamStreamCall[Sent, Received]") -> None:
        try:
            while await self._has_messages.wait():
                self._has_messages.clear()
                while self._messages:
                    await call.write(self._messages.popleft())
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # the call is over, as the reader is about to learn


class WorkerLink(Link):
    name = "worker"

    def __init__(self, address: str, listener: LinkListener, receive: Callable[[worker_pb2.WorkerOutput], None]):
        super().__init__(address, listener)
        self.info = worker_pb2.WorkerInfo()
        self.outbox = Outbox(worker_pb2.WorkerInput)
        self._stub = WorkerStub(self._channel)
        self._receive = receive

    async def compile_grammar(self, grammar: worker_pb2.Grammar) -> None:
        try:
            await self._stub.CompileGrammar(grammar)
        except grpc.RpcError as error:
            raise self._translate(error) from None

    async def _session(self) -> None:
        self.info = await self._stub.GetInfo(worker_pb2.GetWorkerInfoRequest())
        self.outbox.clear()
        self._set_up(True)
        await self.outbox.exchange(self._stub.Run(), self._receive)


class ParserLink(Link):
    name = "parser"

    def __init__(self, address: str, listener: LinkListener, receive: Callable[[parser_pb2.ParseResponse], None]):
        super().__init__(address, listener)
        self.outbox = Outbox(parser_pb2.ParseRequest)
        self._receive = receive

    async def _session(self) -> None:
        health = health_pb2_grpc.HealthStub(self._channel)
        answer = await health.Check(health_pb2.HealthCheckRequest(service="farspan.v1.Parser"))
        if answer.status == health_pb2.HealthCheckResponse.SERVING:
            self.outbox.clear()
            self._set_up(True)
            await self.outbox.exchange(ParserStub(self._channel).Parse(), self._receive)


class PreprocessorLink(Link):
    name = "preprocessor"

    def __init__(self, address: str, listener: LinkListener) -> None:
        super().__init__(address, listener)
        self.info = preprocessor_pb2.PreprocessorInfo()
        self._stub = PreprocessorStub(self._channel)
        self._token_bytes: list[bytes] | None = None
        self._fetching = asyncio.Lock()

    async def prepare(self, request: preprocessor_pb2.PrepareRequest) -> preprocessor_pb2.PreparedPrompt:
        try:
            return await self._stub.Prepare(request)
        except grpc.RpcError as error:
            raise self._translate(error) from None

    async def token_bytes(self) -> list[bytes]:
        """Each token's bytes, fetched when a request first asks for logprobs."""
        async with self._fetching:
            if self._token_bytes is None:
                try:
                    vocabulary = await self._stub.GetVocabulary(preprocessor_pb2.GetVocabularyRequest())
                except grpc.RpcError as error:
                    raise self._translate(error) from None
                data, offsets = vocabulary.data, unpack(f"<{len(vocabulary.offsets) // 4}i", vocabulary.offsets)
                self._token_bytes = [data[start:end] for start, end in pairwise(offsets)]
            return self._token_bytes

    async def _session(self) -> None:
        self.info = await self._stub.GetInfo(preprocessor_pb2.GetPreprocessorInfoRequest())
        self._token_bytes = None
        async for answer in health_pb2_grpc.HealthStub(self._channel).Watch(health_pb2.HealthCheckRequest()):
            self._set_up(answer.status == health_pb2.HealthCheckResponse.SERVING)
