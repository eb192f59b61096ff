"""A row's *ranking*, its running top-k of blocks: `top_k` float32 scores, then their int32 block numbers.

They are sorted by descending score, and equal scores by ascending block.
"""

import math

from farspan.kernels.candidates import LAST_BLOCK, NO_CANDIDATE
from farspan.kernels.cpu.runtime.intrinsics import float32s, int32s, int64s, native

_EMPTY = (1 << 31) - 1  # with a score of -inf, it ranks below every block


@native
def ranking_bytes(top_k: int) -> int:
    return 8 * top_k


@native
def clear_ranking(ranking: int, top_k: int) -> None:
    for rank in range(top_k):
        float32s(ranking)[rank], int32s(ranking)[top_k + rank] = -math.inf, _EMPTY


@native
def lowest_score(ranking: int, top_k: int) -> float:
    """The score that a block needs to enter the ranking."""
    score: float = float32s(ranking)[top_k - 1]
    return score


@native
def offer(ranking: int, top_k: int, score: float, block: int) -> None:
    """Insert a block if it ranks in the top k. A score of NaN counts as -inf."""
    scores, blocks = float32s(ranking), int32s(ranking + 4 * top_k)
    score, rank = -math.inf if math.isnan(score) else score, top_k
    while rank > 0 and (score > scores[rank - 1] or (score == scores[rank - 1] and block < blocks[rank - 1])):
        if rank < top_k:
            scores[rank], blocks[rank] = scores[rank - 1], blocks[rank - 1]
        rank -= 1
    if rank < top_k:
        scores[rank], blocks[rank] = score, block


@native
def merge_ranking(ranking: int, other: int, top_k: int) -> None:
    for rank in range(top_k):
        offer(ranking, top_k, float32s(other)[rank], int32s(other)[top_k + rank])


@native
def write_blocks(ranking: int, top_k: int, out: int) -> None:
    """Write the blocks in ascending order, then -1 for each empty place."""
    blocks = int32s(ranking + 4 * top_k)
    for rank in range(top_k):
        place = 0
        for other in range(top_k):
            place += blocks[other] < blocks[rank]
        if blocks[rank] == _EMPTY:
            int32s(out)[rank] = -1
        else:
            int32s(out)[place] = blocks[rank]


@native
def write_candidates(ranking: int, top_k: int, out: int) -> None:
    """Write the keys of `farspan.kernels.candidates`."""
    for rank in range(top_k):
        bits, block = int32s(ranking)[rank], int32s(ranking)[top_k + rank]
        score = -(bits & 0x7FFFFFFF) if bits < 0 else bits
        int64s(out)[rank] = NO_CANDIDATE if block == _EMPTY else score * (1 << 32) + (LAST_BLOCK - block)
