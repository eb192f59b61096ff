"""Chooses a worker for a prompt, and attributes its cache misses to their causes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from cachetools import LRUCache

from farspan.kv_store.block_hash import BLOCK_SIZE, HASH_BYTES
from farspan.kv_store.index.memory import Match

# Costs are in prompt tokens to compute.
_COST_PER_REQUEST = 128
_COST_PER_QUEUED_TOKEN = 0.25  # a short prefill overtakes a long one, so a queue delays it by only a part of its length
_COST_PER_OFFLOADED_TOKEN = 0.1
_HINT_DISCOUNT = 256  # for the worker that the routing hint last went to, whose cache the index may lag behind
_MAX_HOT_PREFIXES = 4096
_FILL_DECAY = 0.99  # with each request


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    num_held_blocks: int = 0  # of this prompt, including those that it is computing for another request
    num_requests: int = 0
    num_queued_tokens: int = 0  # that it has yet to prefill
    num_offloaded_blocks: int = 0  # those of num_held_blocks that it must fetch from a lower tier
    is_hinted: bool = False  # it got the last request that had this one's routing hint


class Policy(Protocol):
    reads_index: bool

    def choose(self, block_hashes: bytes, num_tokens: int, candidates: Sequence[Candidate]) -> int:
        """The position of the chosen candidate."""


class RoundRobin:
    reads_index = False

    def __init__(self) -> None:
        self._turns = count()

    def choose(self, block_hashes: bytes, num_tokens: int, candidates: Sequence[Candidate]) -> int:
        return next(self._turns) % len(candidates)


class PrefixPolicy:
    """Prefix-aware routing: weighs the tokens that a worker would have to recompute against its load.

    A prefix's heat is the number of earlier requests whose best match ended at the same block. A conversation's match
    grows with each turn, so its heat is 0, and it moves only if the load costs more than recomputing its history. A
    shared system prompt gets hot. A second copy would serve as many requests again, so its cost is divided by the heat.
    Hot requests also prefer the caches that grew least lately, as each may begin a conversation that stays there.
    """

    reads_index = True

    def __init__(self) -> None:
        self._heat: LRUCache[bytes, int] = LRUCache(_MAX_HOT_PREFIXES)
        self._fill: dict[str, float] = {}  # tokens lately added to each worker's cache

    def choose(self, block_hashes: bytes, num_tokens: int, candidates: Sequence[Candidate]) -> int:
        best = max(candidate.num_held_blocks for candidate in candidates)
        last_block = block_hashes[(best - 1) * HASH_BYTES : best * HASH_BYTES]
        heat = self._heat.get(last_block, 0)
        if best:
            self._heat[last_block] = heat + 1
        num_new_tokens = (num_tokens // BLOCK_SIZE - best) * BLOCK_SIZE
        total_fill = sum(self._fill.get(candidate.name, 0.0) for candidate in candidates) or 1.0

        def rank(candidate: Candidate) -> tuple[float, float, float]:
            num_recomputed = BLOCK_SIZE * (
                best - candidate.num_held_blocks + _COST_PER_OFFLOADED_TOKEN * candidate.num_offloaded_blocks
            )
            load = _COST_PER_REQUEST * candidate.num_requests + _COST_PER_QUEUED_TOKEN * candidate.num_queued_tokens
            load -= _HINT_DISCOUNT * candidate.is_hinted
            fill = self._fill.get(candidate.name, 0.0) / total_fill
            return (num_recomputed + heat * num_new_tokens * fill) / (1 + heat) + load, num_recomputed, fill

        index = min(range(len(candidates)), key=lambda index: rank(candidates[index]))
        chosen = candidates[index]
        self._fill = {name: fill * _FILL_DECAY for name, fill in self._fill.items() if fill >= 1}
        self._fill[chosen.name] = self._fill.get(chosen.name, 0.0) + num_tokens - chosen.num_held_blocks * BLOCK_SIZE
        return index


POLICIES: dict[str, type[Policy]] = {"prefix": PrefixPolicy, "round-robin": RoundRobin}


def explain_misses(num_tokens: int, num_cached: int, chosen: Match, others: Sequence[Match]) -> dict[str, int]:
    """The uncached prompt tokens, by cause. The matches date from routing; `num_cached` is what the worker found."""
    num_reusable = (num_tokens - 1) // BLOCK_SIZE  # the last token is always computed

    def reach(start: int, num_blocks: int) -> int:
        return max(start, min(num_blocks, num_reusable) * BLOCK_SIZE)

    held = reach(num_cached, max((match.num_held for match in others), default=0))
    known = reach(held, max(match.num_known for match in (chosen, *others)))
    return {"held_elsewhere": held - num_cached, "evicted": known - held, "new": num_tokens - known}


def num_shared_blocks(block_hashes: bytes, other_hashes: bytes) -> int:
    """The length of two prompts' common prefix. Hashes are chained, so all blocks after a difference differ too."""
    if not block_hashes.startswith(other_hashes[:HASH_BYTES]):
        return 0
    starts = range(0, min(len(block_hashes), len(other_hashes)), HASH_BYTES)
    return bisect_left(starts, True, key=lambda at: not block_hashes.startswith(other_hashes[at : at + HASH_BYTES], at))
