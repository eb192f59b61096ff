import random
from array import array

import pytest

from farspan.model_worker.speculation.ngram import NgramIndex


class CountingArray(array):
    reads = 0

    def __getitem__(self, index):
        value = super().__getitem__(index)
        self.reads += len(value) if isinstance(index, slice) else 1
        return value


def test_a_copy_is_picked_up_again_after_an_edit():
    source = list(range(100, 160))
    tokens = array("i", [1, *source, 2])
    index, guessed = NgramIndex(tokens, 2, 8), []
    for token in [*source[:20], 7, 8, *source[21:]]:
        distance, _ = index.match()
        guessed.append(bool(distance) and tokens[-distance] == token)
        tokens.append(token)
    assert [place for place, right in enumerate(guessed) if not right] == [0, 1, 20, 21, 22, 23]


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (2, 8), (3, 5), (32, 32)])
def test_matches_are_real_and_few_are_missed_whether_indexed_in_bulk_or_one_by_one(shortest, longest):
    rng = random.Random(shortest)
    tokens = array("i", rng.choices(range(50_000), k=3))
    index, found = NgramIndex(tokens, shortest, longest), 0
    for _ in range(60):
        tokens.extend(rng.choices(range(50_000), k=rng.choice([33, 40, 500])))
        index.match()
        start = rng.randrange(len(tokens) - shortest)
        tokens.extend(tokens[start : start + shortest])
        distance, length = index.match()
        found += bool(distance)
        assert not distance or (length >= shortest and tokens[-length:] == tokens[-length - distance : -distance])
    assert found > 45


def test_a_step_reads_no_more_tokens_of_a_long_sequence_than_of_a_short_one():
    def reads(length):
        tokens = CountingArray("i", random.Random(0).choices(range(9), k=length))
        index = NgramIndex(tokens, 2, 8)
        index.match()
        tokens.reads = 0
        for token in random.Random(1).choices(range(9), k=200):
            tokens.append(token)
            index.match()
        return tokens.reads

    assert reads(1 << 20) < 2 * reads(1 << 10)
