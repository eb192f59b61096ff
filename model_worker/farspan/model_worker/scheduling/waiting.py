"""The waiting queue."""

from bisect import bisect_left, insort

from farspan.model_worker.scheduling.sequence import Order, Sequence

_NUM_CANDIDATES = 16  # of each kind, so that a step's cost does not grow with the queue


class WaitingQueue:
    """Sequences that hold no pages, by their order and by their size."""

    def __init__(self) -> None:
        self._in_order: list[Sequence] = []
        self._by_size: list[Sequence] = []
        self._sizes: dict[Sequence, int] = {}  # as they joined; a preempted one may still gain a token

    def __len__(self) -> int:
        return len(self._in_order)

    @property
    def first(self) -> Sequence:
        return self._in_order[0]

    def add(self, sequence: Sequence) -> None:
        self._sizes[sequence] = sequence.num_tokens
        insort(self._in_order, sequence, key=order_of)
        insort(self._by_size, sequence, key=self._size_key)

    def remove(self, sequence: Sequence) -> None:
        del self._in_order[bisect_left(self._in_order, sequence.order, key=order_of)]
        del self._by_size[bisect_left(self._by_size, self._size_key(sequence), key=self._size_key)]
        del self._sizes[sequence]

    def candidates(self) -> list[Sequence]:
        """The first in line and the smallest, in order. No number of large ones can hide a small one."""
        return sorted({*self._in_order[:_NUM_CANDIDATES], *self._by_size[:_NUM_CANDIDATES]}, key=order_of)

    def _size_key(self, sequence: Sequence) -> tuple[int, Order]:
        return self._sizes[sequence], sequence.order


def order_of(sequence: Sequence) -> Order:
    return sequence.order
