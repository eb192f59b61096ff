"""Wakes the readers of a step's output a few at a time.

A message to a gRPC client costs many times what relaying a token does, and gRPC accepts one new call for each turn
of the event loop. Waking hundreds of readers in one turn would therefore starve new requests, and the workers' links.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

_MIN_BATCH_SIZE = 8
_BUSY_READERS = 64  # with more waiting than this, there is a delay between batches, during which deltas merge
_DELAY_S = 0.002
_MAX_BATCHES = 32  # batches grow with the queue, so that the delays add up to little


class Pacer:
    def __init__(self) -> None:
        self._waiting: OrderedDict[Callable[[], None], None] = OrderedDict()
        self._is_scheduled = False

    def add(self, wake: Callable[[], None]) -> None:
        """Queue a reader, which keeps its place if it is already queued. `release` must follow."""
        self._waiting[wake] = None

    def release(self) -> None:
        if not self._is_scheduled:
            self._wake_batch()

    def _wake_batch(self) -> None:
        for _ in range(min(len(self._waiting), max(_MIN_BATCH_SIZE, len(self._waiting) // _MAX_BATCHES))):
            wake = self._waiting.popitem(last=False)[0]
            wake()
        self._is_scheduled = bool(self._waiting)
        if len(self._waiting) > _BUSY_READERS:
            asyncio.get_running_loop().call_later(_DELAY_S, self._wake_batch)
        elif self._waiting:
            asyncio.get_running_loop().call_soon(self._wake_batch)
