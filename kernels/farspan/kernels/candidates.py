"""MSA's candidates: blocks with their scores, as int64 keys that every back end orders and merges in the same way.

A key's upper half is an int32 that orders as the score does. Its lower half is `LAST_BLOCK - block`, so that of two
equal scores the lower block has the greater key.
"""

import torch
from torch import Tensor

LAST_BLOCK = 2**31 - 1
NO_CANDIDATE = -(2**63)
"""The least key, which pads a row of candidates. Its block would be `LAST_BLOCK`."""


def candidate_keys(scores: Tensor, blocks: Tensor) -> Tensor:
    """The keys of `blocks` with float32 `scores`, which are not NaN. -0.0 equals 0.0."""
    bits = scores.view(torch.int32).long()
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * 2**32 + (LAST_BLOCK - blocks)


def merge_candidates(candidates: Tensor) -> Tensor:
    """The result of `Ops.select_blocks`, from every rank's `block_candidates`: [parts, tokens, heads, top_k].

    `candidates` may have any strides, and its parts any order. A CUDA graph can capture this.
    """
    keys = candidates.permute(1, 2, 0, 3).flatten(2).topk(candidates.shape[3], sorted=False).values
    blocks = (LAST_BLOCK - (keys & LAST_BLOCK)).int().sort().values
    return blocks.masked_fill(blocks == LAST_BLOCK, -1).contiguous()
