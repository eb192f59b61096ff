"""What the gateway's connections to the other services share: reconnection, failure detection and batching."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.common.tasks import cancellable
from farspan.rpc.channels import open_channel
from farspan.rpc.contract import CONTRACT_VERSION
from farspan.rpc.errors import RequestError

logger = logging.getLogger(__name__)

RETRY_DELAY_S = 0.2
MAX_TRIES = 3
STOPPED = "it has stopped"
OUTDATED = "it is of an older release than this gateway, and must be updated"
_SILENCE_CHECK_S = 0.25
_POLL_S = 0.5
_REPORT_UNREACHABLE_S = 30.0  # until then, the service is most likely starting
_DISCONNECTED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_MAX_BATCH_BYTES = 1 << 20

Sent = TypeVar("Sent")
Received = TypeVar("Received")


def unavailable(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, message)


class LinkError(Exception):
    """The service is reachable but unusable. The message says why."""


class ServiceLost(Exception):
    """The service went down during a call, which may be retried."""


class Link(ABC):
    """A reconnecting gRPC client of one service. It is down once its session ends or is silent for `timeout_s`."""

    name: str

    def __init__(self, address: str, timeout_s: float, on_change: Callable[[Any], None]) -> None:
        """`on_change` is called with the link whenever its state changes."""
        self.is_up = False
        self.address = address
        self._channel = open_channel(address)
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._came_up = asyncio.Event()
        self._lost_at = -math.inf
        self._silent_s = 0.0
        self._calls: set[grpc.aio.Call] = set()

    async def maintain(self) -> None:
        """Stay connected until cancelled."""
        last_reason, quiet_until = "", time.monotonic() + _REPORT_UNREACHABLE_S
        while True:
            async with self._channel:
                if failure := await cancellable(self._connect()):
                    if failure != last_reason and time.monotonic() >= quiet_until:
                        logger.warning("still waiting for the %s at %s: %s", self.name, self.address, failure)
                        last_reason, quiet_until = failure, time.monotonic() + _REPORT_UNREACHABLE_S
                else:
                    reason = await cancellable(self._run_session())
                    if self.is_up:
                        logger.warning("lost the %s at %s: %s", self.name, self.address, reason)
                        self._set_up(False)
                    elif reason not in (STOPPED, last_reason):
                        logger.warning("cannot use the %s at %s: %s", self.name, self.address, reason)
                    last_reason, quiet_until = reason, time.monotonic() + _REPORT_UNREACHABLE_S
            await asyncio.sleep(RETRY_DELAY_S)
            # A new channel looks the name up again. The old one may be pinned to a frozen replica, or a former address.
            self._channel = open_channel(self.address)

    def raise_if_down_for(self, grace_s: float) -> None:
        if not self.is_up and time.monotonic() >= self._lost_at + grace_s:
            raise unavailable(f"the {self.name} is unavailable: it is still starting, or has stopped")

    async def wait_until_up(self, timeout_s: float) -> None:
        """Wait for the service, or raise once it has been down for `timeout_s`, however late the wait began."""
        while not self.is_up:
            self.raise_if_down_for(timeout_s)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._lost_at + timeout_s - time.monotonic()):
                    await self._came_up.wait()

    @abstractmethod
    async def _session(self, tasks: asyncio.TaskGroup) -> None:
        """Call `_set_up(True)` once the service answers, and return or raise when it is gone. `tasks` end with it."""

    async def _connect(self) -> str:
        """Try once to reach the service. Returns why that failed, or "" if it answered."""
        check = health_pb2_grpc.HealthStub(self._channel).Check
        try:
            await check(health_pb2.HealthCheckRequest(), timeout=self._timeout_s / 2)
        except grpc.RpcError as error:
            failure = RequestError.from_rpc(error)
            return failure.message or failure.status.name
        return ""

    @staticmethod
    def _require_contract(version: int) -> None:
        if version < CONTRACT_VERSION:
            raise LinkError(OUTDATED)

    async def _run_session(self) -> str:
        """Run one session, and return why it ended."""
        reason = STOPPED
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_for_silence())
                await self._session(tasks)
                raise LinkError(STOPPED)
        except* grpc.RpcError as errors:
            error = RequestError.from_rpc(cast(grpc.RpcError, errors.exceptions[0]))
            reason = STOPPED if error.status in _DISCONNECTED else error.message
        except* LinkError as errors:
            reason = str(errors.exceptions[0])
        except* Exception:
            logger.exception("the connection to the %s failed", self.name)
        finally:
            for call in self._calls:
                call.cancel()
        return reason

    async def _watch_for_silence(self) -> None:
        """End a silent session. Counting checks, not clock time, keeps a paused gateway from blaming the service."""
        self._silent_s = 0.0
        while self._silent_s < self._timeout_s:
            await asyncio.sleep(_SILENCE_CHECK_S)
            self._silent_s += _SILENCE_CHECK_S
        raise LinkError(f"it was silent for {self._timeout_s:g} s")

    async def _poll_health(self) -> None:
        """Poll a service that sends no heartbeats. An HTTP/2 ping would be answered even by one that hangs."""
        check = health_pb2_grpc.HealthStub(self._channel).Check
        while True:
            await asyncio.sleep(_POLL_S)
            await check(health_pb2.HealthCheckRequest())
            self._silent_s = 0.0

    async def _await_call(self, call: "grpc.aio.UnaryUnaryCall[Any, Received]") -> Received:
        """The result of a call made for a request. Raises `ServiceLost` if the link goes down first."""
        self._calls.add(call)
        try:
            return await call
        except grpc.RpcError as error:
            if (failure := RequestError.from_rpc(error)).status not in _DISCONNECTED:
                raise failure from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        finally:
            self._calls.remove(call)
        await asyncio.sleep(RETRY_DELAY_S)  # so that the link is marked down before a retry
        raise ServiceLost

    def _set_up(self, is_up: bool) -> None:
        if is_up == self.is_up:
            return
        self.is_up = is_up
        if is_up:
            self._came_up.set()
        else:
            self._came_up.clear()
            self._lost_at = time.monotonic()
        self._on_change(self)


class Outbox(Generic[Sent]):
    """The send queue of a streaming call. All that is added during a write is batched into the next message.

    It holds only what belongs to admitted requests, so the limits on those bound it.
    """

    def __init__(self, new_message: Callable[[], Sent]) -> None:
        self._new_message = new_message
        self._messages: deque[Sent] = deque()
        self._last_bytes = 0
        self._has_messages = asyncio.Event()

    def next_message(self, adding_bytes: int = 0) -> Sent:
        """The message to add to."""
        if not self._messages or self._last_bytes + adding_bytes > _MAX_BATCH_BYTES:
            self._messages.append(self._new_message())
            self._last_bytes = 0
            self._has_messages.set()
        self._last_bytes += adding_bytes
        return self._messages[-1]

    async def exchange(
        self, call: "grpc.aio.StreamStreamCall[Sent, Received]", receive: Callable[[Received], None]
    ) -> None:
        """Send the queued messages and pass each response to `receive`, until the call ends."""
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
