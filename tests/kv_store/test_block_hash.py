import hashlib
import struct
from array import array

import numpy as np
import pytest

from farspan.kernels.specs import PAGE_SIZE
from farspan.kv_store.block_hash import BLOCK_SIZE, MediaSpan, hash_blocks, root_hash, split_hashes

ROOT = root_hash("model")
TOKENS = list(range(1000, 1400))


def test_a_block_is_a_page():
    assert BLOCK_SIZE == PAGE_SIZE


@pytest.mark.parametrize(("length", "count"), [(0, 0), (127, 0), (128, 1), (129, 1), (255, 1), (256, 2)])
def test_only_full_blocks_are_hashed(length, count):
    assert hash_blocks(ROOT, TOKENS[:length]) == hash_blocks(ROOT, TOKENS)[:count]


def test_the_encoding_is_stable():
    root = hashlib.sha256(b"\0" + struct.pack("<Q", 5) + b"model" + struct.pack("<Q", 0)).digest()
    assert hash_blocks(ROOT, TOKENS)[0] == hashlib.sha256(b"\1" + root + struct.pack("<128I", *TOKENS[:128])).digest()


def test_a_chain_can_be_continued_from_any_block_and_any_container():
    whole = hash_blocks(ROOT, TOKENS)
    for rest in (TOKENS[128:], array("i", TOKENS[128:]), np.array(TOKENS[128:])):
        assert hash_blocks(whole[0], rest) == whole[1:]
    assert split_hashes(b"".join(whole)) == whole


def test_a_changed_token_changes_its_block_and_all_later_ones():
    changed = [*TOKENS[:128], 7, *TOKENS[129:]]
    same = [a == b for a, b in zip(hash_blocks(ROOT, TOKENS), hash_blocks(ROOT, changed), strict=True)]
    assert same == [True, False, False]


def test_identity_and_salt_cannot_be_confused():
    pairs = [("ab", ""), ("a", "b"), ("", "ab"), ("ab", "\0"), ("ab\0", ""), ("ab", "\ud800"), ("ab", "?")]
    assert len({root_hash(*pair) for pair in pairs}) == len(pairs)


def test_media_counts_from_the_first_block_that_it_overlaps():
    spans = [[], [MediaSpan(255, 2, b"cat")], [MediaSpan(255, 2, b"dog")], [MediaSpan(254, 2, b"cat")]]
    chains = [hash_blocks(ROOT, TOKENS, media) for media in spans]
    assert [len(set(block)) for block in zip(*chains, strict=True)] == [1, 4, 4]
    assert hash_blocks(chains[1][1], TOKENS[256:], [MediaSpan(-1, 2, b"cat")]) == chains[1][2:]


def test_misshapen_hashes_are_refused():
    with pytest.raises(ValueError, match="33 bytes"):
        split_hashes(bytes(33))
    with pytest.raises(ValueError, match="not 3"):
        hash_blocks(b"abc", TOKENS)
