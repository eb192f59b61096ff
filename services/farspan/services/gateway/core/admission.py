"""Admission control: limits on what all of a gateway's open requests may hold together."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from farspan.common.limits import Limit
from farspan.rpc.errors import RequestError, too_large
from farspan.services.gateway.core.calls import Call, Calls, current_call

_SMALL_SHARE = 1 / 4096


class Quota:
    """When it is full, clients that have stalled are dropped to make room. Its last eighth is for small requests."""

    def __init__(self, limit: Limit, calls: Calls) -> None:
        self.limit = limit
        self._calls = calls
        self._used = 0
        self._held: Counter[Call | None] = Counter()

    def require(self, amount: int, param: str = "n", own_call: Call | None = None) -> None:
        """Raises unless the call may hold `amount` more. `param` is named if it never could."""
        room = self.limit.maximum
        if (total := amount + (self._held[own_call] if own_call else 0)) > room:
            raise too_large(param, f"takes the request over the limit of {self.limit}")
        if total > max(1, room * _SMALL_SHARE):
            room = max(total, room - room // 8)
        if (excess := self._used + amount - room) <= 0:
            return
        holders = [call for call in self._calls.stalled() if self._held[call]]
        if sum(self._held[call] for call in holders) < excess:
            raise self._full()
        for call in holders:
            if excess > 0:
                excess -= self._held[call]
                call.drop(self._full())
        if own_call and own_call.is_dropped:
            raise self._full()

    @contextmanager
    def hold(self, amount: int = 0, param: str = "n") -> Iterator[Callable[[int], None]]:
        """Yields a function that adds to the amount."""
        call, held = current_call.get(), 0

        def add(more: int) -> None:
            nonlocal held
            self.require(more, param, call)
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
