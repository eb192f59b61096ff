"""Admission control: limits on what all of a gateway's open requests may hold together."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from farspan.common.limits import Limit
from farspan.rpc.errors import RequestError, too_large
from farspan.services.gateway.core.calls import Call, Calls, current_call


class Quota:
    """When it is full, clients that have stalled are dropped to make room."""

    def __init__(self, limit: Limit, calls: Calls) -> None:
        self.limit = limit
        self._calls = calls
        self._used = 0
        self._held: Counter[Call | None] = Counter()

    def require(self, amount: int) -> None:
        if amount > self.limit.maximum:  # waiting would not help
            raise too_large("n", f"takes the request over the limit of {self.limit}")
        if (excess := self._used + amount - self.limit.maximum) <= 0:
            return
        holders = [call for call in self._calls.stalled() if self._held[call]]
        if sum(self._held[call] for call in holders) < excess:
            raise self._full()
        for call in holders:
            if excess > 0:
                excess -= self._held[call]
                call.drop(self._full())
        if (call_itself := current_call.get()) and call_itself.is_dropped:
            raise self._full()

    @contextmanager
    def hold(self, amount: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds to the amount."""
        call, held = current_call.get(), 0

        def add(more: int) -> None:
            nonlocal held
            if held and held + more > self.limit.maximum:
                raise too_large("stream", f"must be true for this reply, which is over the limit of {self.limit}")
            self.require(more)
            held += more
            self._used += more
            self._held[call] += more

        try:
            add(amount)
            yield add
        finally:
            self._used -= held
            self._held[call] -= held
            if not self._held[call]:
                del self._held[call]

    def _full(self) -> RequestError:
        message = f"the server is at its limit of {self.limit}; try again later"
        return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, reason="queue_full")
