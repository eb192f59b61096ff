"""Keep-alives for streams. Proxies close an idle stream after a minute, and a queue or a prefill can take longer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

Message = TypeVar("Message")


class KeepAliveWriter(Generic[Message]):
    """A stream writer that, inside `async with`, sends a `keep_alive()` after each `interval_s` without a write."""

    def __init__(
        self, write: Callable[[Message], Awaitable[None]], keep_alive: Callable[[], Message], interval_s: float
    ) -> None:
        self._write = write
        self._keep_alive = keep_alive
        self._interval_s = interval_s
        self._due_at = time.monotonic() + interval_s
        self._lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._send_keep_alives())
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())  # the client has left
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        try:
            if kind is not asyncio.CancelledError:  # a last message follows, so do not interrupt a write
                await self._lock.acquire()
        finally:
            self._task.cancel()

    async def write(self, message: Message) -> None:
        async with self._lock:
            await self._write(message)
        self._due_at = time.monotonic() + self._interval_s

    async def _send_keep_alives(self) -> None:
        while True:
            await asyncio.sleep(self._due_at - time.monotonic())
            if self._lock.locked():  # a write is under way
                self._due_at = time.monotonic() + self._interval_s
            elif time.monotonic() >= self._due_at:
                await self.write(self._keep_alive())
