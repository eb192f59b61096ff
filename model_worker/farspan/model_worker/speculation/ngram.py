"""N-gram drafting (prompt lookup): find the last few tokens earlier in the sequence, and propose what followed."""

from array import array
from bisect import bisect_right
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from farspan.model_worker.scheduling.sequence import Sequence
from farspan.model_worker.speculation.drafter import Computed, Draft

_MULTIPLIER = 0x9E3779B97F4A7C15
_WORD = (1 << 64) - 1
_BULK_TOKENS = 64  # from here on, NumPy indexes new tokens faster than a loop
_LONGEST_MATCH = 32  # matches are compared this far back
_BUCKET_STARTS = (2, 3, 4, 6, 9, 16, 32)  # the lengths of match at which the next bucket begins


class NgramIndex:
    """A hash table of where each n-gram last ended. A collision overwrites. Hits are checked against the tokens.

    Indexing costs the same for every token, and a look-up the same at any length.
    """

    def __init__(self, token_ids: "array[int]", shortest: int, longest: int) -> None:
        self._token_ids = token_ids  # the sequence's own, which grows
        self._shortest, self._longest = shortest, longest
        self._orders = {min(shortest << doubling, longest) for doubling in range(longest.bit_length() + 1)}
        self._table = np.zeros(0, np.int32)
        self._shift = 64
        self._num_indexed = 0  # n-grams that end before this position are in the table
        self._distance = 0  # back to the source of the last match

    def match(self) -> tuple[int, int]:
        """How far back the text that ends the sequence also stands, and how many tokens agree; (0, 0) if nowhere."""
        end = len(self._token_ids)
        self._index(end - 1)
        sources = [int(self._table[cell]) for cell in reversed(self._cells(end))]
        # Among equals, go on with the passage that is being copied.
        distances = dict.fromkeys([self._distance, *(end - source for source in sources if source)])
        lengths = {distance: self._agreement(distance) for distance in distances}
        distance = max(lengths, key=lengths.__getitem__)
        if lengths[distance] < self._shortest:
            return 0, 0
        self._distance = distance
        return distance, lengths[distance]

    def _agreement(self, distance: int) -> int:
        tokens, length = self._token_ids, 0
        most = min(_LONGEST_MATCH, len(tokens) - distance) if distance else 0
        while length < most and tokens[-1 - length] == tokens[-1 - length - distance]:
            length += 1
        return length

    def _cells(self, end: int) -> list[int]:
        """The cells of the n-grams that end just before `end`, shortest first."""
        cells, state = [], 0
        for order in range(1, min(self._longest, end) + 1):
            state = (state + self._token_ids[end - order] + 1) * _MULTIPLIER & _WORD
            if order in self._orders:
                cells.append(state >> self._shift)
        return cells

    def _index(self, last_end: int) -> None:
        if len(self._table) < 2 * len(self._orders) * (last_end + 1):  # doubling keeps the cost a token constant
            bits = (2 * len(self._orders) * (last_end + 1024)).bit_length()
            self._table, self._shift, self._num_indexed = np.zeros(1 << bits, np.int32), 64 - bits, 0
        first_end, self._num_indexed = self._num_indexed + 1, last_end
        looped = last_end if last_end - first_end < _BULK_TOKENS else self._longest - 1
        for end in range(first_end, looped + 1):
            for cell in self._cells(end):
                self._table[cell] = end
        if (first_end := max(first_end, looped + 1)) > last_end:
            return
        tokens = np.array(self._token_ids[first_end - self._longest : last_end], np.uint64) + np.uint64(1)
        ends = np.arange(first_end, last_end + 1, dtype=np.int32)
        states = np.zeros(len(ends), np.uint64)
        for order in range(1, self._longest + 1):
            states = (states + tokens[self._longest - order :][: len(ends)]) * np.uint64(_MULTIPLIER)
            if order in self._orders:
                self._table[states >> np.uint64(self._shift)] = ends


class NgramDrafter:
    """The n-gram `Drafter`. A token's confidence bucket follows the length of the match that leads up to it."""

    prior_acceptance_rates = (0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.9, 0.95)
    round_cost = 0.0

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._indexes: WeakKeyDictionary[Sequence, NgramIndex] = WeakKeyDictionary()

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            sequence = draft.chunk.sequence
            if sequence not in self._indexes:
                self._indexes[sequence] = NgramIndex(sequence.token_ids, self._shortest, self._longest)
            distance, length = self._indexes[sequence].match()
            while distance and draft.wants_more:
                place = len(draft.token_ids)  # a source that runs into the draft itself is a loop, and repeats
                draft.add(sequence.token_ids[place % distance - distance], bisect_right(_BUCKET_STARTS, length + place))

    def observe(self, computed: list[Computed], aux_states: tuple[Tensor, ...]) -> None:
        """Nothing to do: it reads only the tokens."""
