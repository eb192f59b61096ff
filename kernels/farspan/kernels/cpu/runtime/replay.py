"""A run of ops recorded as their kernel calls, so that it can be repeated without the Python around them.

That Python only checks shapes and packs addresses, but streaming the weights evicts it from every cache, and it then
takes a tenth of a decode step.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor


class Tape:
    """It repeats kernels alone, on the same memory, in the thread that recorded it. It keeps every op's result."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.calls: list[Callable[[], int]] = []
        self.results: list[Tensor] = []

    def copy(self, tensor: Tensor) -> Tensor:
        """A clone that is made again on each replay."""
        clone = tensor.clone()

        def refresh() -> int:
            clone.copy_(tensor)
            return 0

        self.calls.append(refresh)
        return clone

    def replay(self) -> None:
        assert threading.current_thread() is self.thread  # the calls name its workspace
        for call in self.calls:
            if call():
                raise IndexError("a replayed step names a slot, a page or an expert that does not exist")


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


@contextmanager
def recording() -> Iterator[Tape]:
    """Ops run as usual inside the block. The caller must keep their other arguments alive for as long as the tape."""
    current.tape = tape = Tape()
    try:
        yield tape
    finally:
        current.tape = None
