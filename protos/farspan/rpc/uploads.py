"""A deadline and a memory limit for the requests that gRPC has yet to receive whole.

gRPC does not say how much of a message it has buffered, so the process's growth stands in for that.
"""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

import grpc
import psutil

from farspan.common import limits
from farspan.rpc.errors import RequestError

Message = TypeVar("Message")

_CHECK_S = 0.1


class Uploads:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._started_at: dict[asyncio.Timeout, float] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def receive(self, message: Awaitable[Message]) -> Message:
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout_s) as timeout:
                self._started_at[timeout] = started_at
                self._watcher = self._watcher or asyncio.create_task(self._watch())
                try:
                    return await message
                finally:
                    del self._started_at[timeout]
        except TimeoutError:
            if time.monotonic() - started_at < self._timeout_s - _CHECK_S:
                text = f"the server is at its limit of {limits.GRPC_UPLOADS}; try again later"
                raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, text, reason="queue_full") from None
            text = f"the request did not arrive within {self._timeout_s:g} s"
            raise RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, text) from None

    async def _watch(self) -> None:
        """Runs while any upload is under way."""
        process = psutil.Process()
        baseline = process.memory_info().rss
        while self._started_at:
            checked_at = time.monotonic()
            await asyncio.sleep(_CHECK_S)
            slow = [timeout for timeout, started_at in self._started_at.items() if started_at <= checked_at]
            if not slow:
                baseline = process.memory_info().rss
            elif process.memory_info().rss - baseline > limits.GRPC_UPLOADS.maximum:
                for timeout in slow:
                    if not timeout.expired():
                        timeout.reschedule(0)
        self._watcher = None
