"""The clients' open calls, and how long each has kept the gateway waiting."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import grpc

from farspan.rpc.errors import RequestError

STALLED_S = 0.5  # a client that is this far behind gives up what it holds, if another needs it
_STALLED_BYTES_PER_S = 1 << 20  # a slower upload falls behind
_MIN_BYTES_PER_S = 1 << 10  # a slower one times out in the end
_CHECK_S = 0.25

Drop = Callable[[RequestError], object]
"""Ends a call. The error reaches its client only if that is still reading."""


class Call:
    """One request, from its arrival until the last byte of its reply has been sent."""

    __slots__ = ("_calls", "_drop", "behind_since", "deadline", "error", "sent_error")

    def __init__(self, calls: "Calls") -> None:
        self._calls = calls
        self.error: RequestError | None = None  # why it was dropped
        self.sent_error: RequestError | None = None  # what an HTTP client was answered with

    @property
    def is_dropped(self) -> bool:
        return self.error is not None

    @contextmanager
    def waiting(self, drop: Drop) -> Iterator[None]:
        """Wraps each wait for the client to send or to read."""
        self._drop, self.behind_since = drop, time.monotonic()
        self.deadline = self.behind_since + self._calls.timeout_s
        self._calls.waiting.add(self)
        try:
            yield
        finally:
            if not self.is_dropped:
                self._calls.waiting.discard(self)

    def progress(self, num_bytes: int) -> None:
        """Credit the client with bytes that it has sent or read during a wait. Credit is not saved up."""
        now = time.monotonic()
        self.behind_since = min(now, self.behind_since + num_bytes / _STALLED_BYTES_PER_S)
        self.deadline = min(now + self._calls.timeout_s, self.deadline + num_bytes / _MIN_BYTES_PER_S)

    def drop(self, error: RequestError) -> None:
        if not self.is_dropped:
            self.error = error
            self._drop(error)


current_call: ContextVar[Call | None] = ContextVar("call", default=None)


class Calls:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.waiting: set[Call] = set()  # with those that have been dropped, and have yet to end
        self.are_over = asyncio.Event()
        self.are_over.set()
        self._num_open = 0

    @contextmanager
    def open(self) -> Iterator[Call]:
        token = current_call.set(call := Call(self))
        self._num_open += 1
        self.are_over.clear()
        try:
            yield call
        finally:
            current_call.reset(token)
            self.waiting.discard(call)
            self._num_open -= 1
            if not self._num_open:
                self.are_over.set()

    def stalled(self) -> list[Call]:
        """Those to drop when there is no room, first to last."""
        latest = time.monotonic() - STALLED_S
        stalled = [call for call in self.waiting if call.is_dropped or call.behind_since < latest]
        return sorted(stalled, key=lambda call: (not call.is_dropped, call.behind_since))

    async def enforce_deadlines(self) -> None:
        """Runs until cancelled."""
        message = f"the client kept the server waiting for {self.timeout_s:g} s (--client-timeout)"
        while True:
            checked_at = time.monotonic()  # not after the sleep, so that a pause of the gateway is not blamed on them
            await asyncio.sleep(_CHECK_S)
            for call in [call for call in self.waiting if call.deadline < checked_at]:
                call.drop(RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, message))
