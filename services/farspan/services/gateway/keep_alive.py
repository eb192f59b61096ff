"""Keeps a stream from falling silent. Proxies cut one after a minute, and a queue or a long prefill takes longer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

Message = TypeVar("Message")


class KeptAlive(Generic[Message]):
    """Inside `async with`, `filler` is written whenever nothing has been for `interval_s`."""

    def __init__(self, write: Callable[[Message], Awaitable[None]], filler: Message, interval_s: float) -> None:
        self._write = write
        self._filler = filler
        self._interval_s = interval_s
        self._due_at = time.monotonic() + interval_s
        self._writing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._filling = asyncio.create_task(self._fill())
        self._filling.add_done_callback(lambda task: task.cancelled() or task.exception())  # the client has left
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        try:
            if kind is not asyncio.CancelledError:  # the stream has an ending to come, so a write must not be cut
                await self._writing.acquire()
        finally:
            self._filling.cancel()

    async def write(self, message: Message) -> None:
        async with self._writing:
            await self._write(message)
        self._due_at = time.monotonic() + self._interval_s

    async def _fill(self) -> None:
        while True:
            await asyncio.sleep(self._due_at - time.monotonic())
            if time.monotonic() >= self._due_at:
                await self.write(self._filler)
