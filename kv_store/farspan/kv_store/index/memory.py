"""The prefix index in a gateway's memory. Entries are hints: a wrong one costs time, never a wrong answer.

Each worker process has a table from a block's key to the tiers that hold it. A worker evicts a sequence from
its tail, so what it holds of a prompt is a prefix, and a binary search finds the length.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from farspan.kv_store.block_hash import HASH_BYTES
from farspan.kv_store.block_pool import DEVICE_TIER
from farspan.protos.v1.worker_pb2 import BlockChanges

KEY_BYTES = 8
"""A block's key is the start of its hash. Workers match whole hashes, so a collision could only misdirect a request."""


@dataclass(frozen=True, slots=True)
class Match:
    """How many of a prompt's leading blocks one worker has."""

    num_held: int = 0  # in any tier
    num_known: int = 0  # those, and the ones after them that it has evicted
    num_offloaded: int = 0  # the last of num_held, which are only in a tier below the device


class PrefixIndex(Protocol):
    async def lookup(self, block_hashes: bytes, incarnations: Sequence[str]) -> list[Match]:
        """A match for each worker, given a prompt's hashes, concatenated. An unreachable index matches nothing."""


class MemoryIndex:
    """The index of one gateway, which its workers feed directly."""

    def __init__(self) -> None:
        self._tables: dict[str, dict[bytes, int]] = {}

    def apply(self, incarnation: str, changes: BlockChanges) -> None:
        table = self._tables.setdefault(incarnation, {})
        if changes.reset:
            table.clear()
        table.update(zip(_split(changes.keys), changes.tiers, strict=True))
        for key in _split(changes.forgotten_keys):
            table.pop(key, None)

    def drop(self, incarnation: str) -> None:
        self._tables.pop(incarnation, None)

    async def lookup(self, block_hashes: bytes, incarnations: Sequence[str]) -> list[Match]:
        return [_match(self._tables.get(incarnation, {}), block_hashes) for incarnation in incarnations]


def keys_of(block_hashes: bytes) -> bytes:
    """The keys of concatenated hashes, concatenated."""
    return memoryview(block_hashes).cast("Q")[:: HASH_BYTES // KEY_BYTES].tobytes()


def _split(keys: bytes) -> list[bytes]:
    return [keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)]


def _match(table: Mapping[bytes, int], block_hashes: bytes) -> Match:
    def tiers(start: int) -> int | None:
        return table.get(block_hashes[start : start + KEY_BYTES])

    starts = range(0, len(block_hashes), HASH_BYTES)
    if tiers(0) is None:
        return Match()
    num_on_device = bisect_left(starts, True, key=lambda start: not (tiers(start) or 0) & DEVICE_TIER)
    num_held = bisect_left(starts, True, num_on_device, key=lambda start: not tiers(start))
    num_known = bisect_left(starts, True, num_held, key=lambda start: tiers(start) is None)
    return Match(num_held, num_known, num_held - num_on_device)
