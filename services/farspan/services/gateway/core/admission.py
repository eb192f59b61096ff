"""Admission control: limits on what all of a gateway's open requests may hold together."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from farspan.common.limits import Limit
from farspan.rpc.errors import RequestError, too_large


class Quota:
    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self._used = 0
        self.is_unused = asyncio.Event()
        self.is_unused.set()

    def require(self, amount: int) -> None:
        if amount > self.limit.maximum:  # waiting would not help
            raise too_large("n", f"takes the request over the limit of {self.limit}")
        if self._used + amount > self.limit.maximum:
            message = f"the server is at its limit of {self.limit}; try again later"
            raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, reason="queue_full")

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        self.require(amount)
        self._used += amount
        self.is_unused.clear()
        try:
            yield
        finally:
            self._used -= amount
            if not self._used:
                self.is_unused.set()
