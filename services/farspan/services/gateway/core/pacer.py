"""Wakes the readers of a step's output a few at a time.

A message to a gRPC client costs many times what relaying a token does, and gRPC accepts one new call for each turn
of the event loop. Waking hundreds of readers in one turn would therefore starve new requests, and the workers' links.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

_SLICE = 8
_CROWD = 64  # with more readers waiting than this, the loop rests between slices, and their deltas merge meanwhile
_REST_S = 0.002
_MAX_SLICES = 32  # for all who wait, so that the rests add up to little


class Pacer:
    def __init__(self) -> None:
        self._waiting: OrderedDict[Callable[[], None], None] = OrderedDict()
        self._is_scheduled = False

    def add(self, wake: Callable[[], None]) -> None:
        """One that is already waiting keeps its place. `release` must follow."""
        self._waiting[wake] = None

    def release(self) -> None:
        if not self._is_scheduled:
            self._wake_some()

    def _wake_some(self) -> None:
        for _ in range(min(len(self._waiting), max(_SLICE, len(self._waiting) // _MAX_SLICES))):
            wake = self._waiting.popitem(last=False)[0]
            wake()
        self._is_scheduled = bool(self._waiting)
        if len(self._waiting) > _CROWD:
            asyncio.get_running_loop().call_later(_REST_S, self._wake_some)
        elif self._waiting:
            asyncio.get_running_loop().call_soon(self._wake_some)
