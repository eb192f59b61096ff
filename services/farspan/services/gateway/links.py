"""The gateway's connections to the inner services. Each notices when its peer goes away, and finds it again."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from itertools import pairwise
from struct import unpack
from typing import Generic, Protocol, TypeVar, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.protos.v1 import parser_pb2, preprocessor_pb2
from farspan.protos.v1.parser_pb2_grpc import ParserStub
from farspan.protos.v1.preprocessor_pb2_grpc import PreprocessorStub
from farspan.rpc.channels import open_channel
from farspan.rpc.errors import RequestError

logger = logging.getLogger(__name__)

RETRY_DELAY_S = 0.2
MAX_TRIES = 3
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_FULL_MESSAGE_BYTES = 1 << 20

Sent = TypeVar("Sent")
Received = TypeVar("Received")


def unavailable(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, message)


class LinkListener(Protocol):
    def link_changed(self, link: "Link") -> None: ...


class LinkError(Exception):
    """The peer is there, but of no use. The message says why."""


class Link(ABC):
    name: str

    def __init__(self, address: str, listener: LinkListener) -> None:
        self.is_up = False
        self.address = address
        self._channel = open_channel(address)
        self._listener = listener
        self._came_up = asyncio.Event()
        self._lost_at = -math.inf

    async def maintain(self) -> None:
        """Stay connected until cancelled."""
        last_reason = ""
        async with self._channel:
            while True:
                reason, is_notable = "it has stopped", False
                try:
                    await self._channel.channel_ready()
                    await self._session()
                except* grpc.RpcError as errors:
                    error = RequestError.from_rpc(cast(grpc.RpcError, errors.exceptions[0]))
                    if is_notable := error.status not in _GONE:
                        reason = error.message
                except* LinkError as errors:
                    reason, is_notable = str(errors.exceptions[0]), True
                except* Exception:
                    logger.exception("the connection to the %s failed", self.name)
                if self.is_up:
                    logger.warning("lost the %s at %s: %s", self.name, self.address, reason)
                    self._set_up(False)
                elif is_notable and reason != last_reason:
                    logger.warning("cannot use the %s at %s: %s", self.name, self.address, reason)
                last_reason = reason
                await asyncio.sleep(RETRY_DELAY_S)

    def require_hope(self, timeout_s: float) -> None:
        """Raise unless the peer is there, or was within the last `timeout_s`."""
        if not self.is_up and time.monotonic() >= self._lost_at + timeout_s:
            raise unavailable(f"the {self.name} is unavailable: it is still starting, or has stopped")

    async def wait_until_up(self, timeout_s: float) -> None:
        """Raises once the peer has been gone for `timeout_s`, however late the wait began."""
        while not self.is_up:
            self.require_hope(timeout_s)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._lost_at + timeout_s - time.monotonic()):
                    await self._came_up.wait()

    @abstractmethod
    async def _session(self) -> None:
        """Call `_set_up(True)` once the peer answers, and return or raise when it is gone."""

    def _set_up(self, is_up: bool) -> None:
        if is_up == self.is_up:
            return
        self.is_up = is_up
        if is_up:
            self._came_up.set()
        else:
            self._came_up.clear()
            self._lost_at = time.monotonic()
        self._listener.link_changed(self)

    def _translate(self, error: grpc.RpcError) -> RequestError:
        failure = RequestError.from_rpc(error)
        return unavailable(f"the {self.name} is unavailable") if failure.status in _GONE else failure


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
        if not self._messages or self._last_bytes + adding_bytes > _FULL_MESSAGE_BYTES:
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


class ParserLink(Link):
    name = "parser"

    def __init__(self, address: str, listener: LinkListener, receive: Callable[[parser_pb2.ParseResponse], None]):
        super().__init__(address, listener)
        self.outbox = Outbox(parser_pb2.ParseRequest)
        self._receive = receive

    async def _session(self) -> None:
        stub = ParserStub(self._channel)
        async for _ in stub.Parse(iter(())):  # an empty call shows that the parser is there, and takes our secret
            pass
        self.outbox.clear()
        self._set_up(True)
        await self.outbox.exchange(stub.Parse(), self._receive)


class PreprocessorLink(Link):
    """A call waits for a preprocessor that is restarting, and is made again if the preprocessor dies under it."""

    name = "preprocessor"

    def __init__(self, address: str, listener: LinkListener, failover_timeout_s: float) -> None:
        super().__init__(address, listener)
        self.info = preprocessor_pb2.PreprocessorInfo()
        self._stub = PreprocessorStub(self._channel)
        self._failover_timeout_s = failover_timeout_s
        self._token_bytes: list[bytes] | None = None
        self._fetching = asyncio.Lock()
        self._last_try = asyncio.Lock()

    async def prepare(self, request: preprocessor_pb2.PrepareRequest) -> preprocessor_pb2.PreparedPrompt:
        return await self._call(lambda: self._stub.Prepare(request))

    async def token_bytes(self) -> list[bytes]:
        """Each token's bytes, fetched when a request first asks for logprobs."""
        async with self._fetching:
            if self._token_bytes is None:
                vocabulary = await self._call(lambda: self._stub.GetVocabulary(preprocessor_pb2.GetVocabularyRequest()))
                data, offsets = vocabulary.data, unpack(f"<{len(vocabulary.offsets) // 4}i", vocabulary.offsets)
                self._token_bytes = [data[start:end] for start, end in pairwise(offsets)]
            return self._token_bytes

    async def _call(self, begin: Callable[[], Awaitable[Received]]) -> Received:
        """Last tries take turns, so that a request that kills the preprocessor takes no other with it."""
        for tries_left in reversed(range(MAX_TRIES)):
            async with nullcontext() if tries_left else self._last_try:
                await self.wait_until_up(self._failover_timeout_s)
                try:
                    return await begin()
                except grpc.RpcError as error:
                    if (failure := RequestError.from_rpc(error)).status not in _GONE:
                        raise failure from None
                await asyncio.sleep(RETRY_DELAY_S)  # for the link to notice too
        raise unavailable(f"the preprocessor stopped {MAX_TRIES} times during the request")

    async def _session(self) -> None:
        self.info = await self._stub.GetInfo(preprocessor_pb2.GetPreprocessorInfoRequest())
        self._token_bytes = None
        async for answer in health_pb2_grpc.HealthStub(self._channel).Watch(health_pb2.HealthCheckRequest()):
            self._set_up(answer.status == health_pb2.HealthCheckResponse.SERVING)
