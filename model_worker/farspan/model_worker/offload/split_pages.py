"""Pages under context parallelism, of which a rank holds and stores only a part that depends on the page's number.

A rank's block is then one section, with the rows that it has of that page. It has an entry in each tier even for a
block of which it holds nothing, so that the leader's tiers can still stand for every rank's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from farspan.kernels.specs import LayerCache
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.context_parallel import SplitCache
from farspan.model_worker.layers.sharding import ALL_BLOCKS, BlockSplit


@dataclass(frozen=True, slots=True)
class SplitRows:
    """A rank's [pages, bytes] of one tensor, indexed by the pool's page numbers."""

    rows: Tensor
    split: BlockSplit

    def __getitem__(self, page: int) -> Tensor:
        """Empty for another rank's page."""
        return self.rows[page // self.split.stride] if self.split.holds(page) else self.rows[0, :0]


def split_tensors(caches: Sequence[Cache]) -> list[tuple[Tensor, BlockSplit]]:
    """Every tensor of the caches, with the blocks that it has. Empty without context parallelism."""
    if not any(isinstance(cache, SplitCache) for cache in caches):
        return []
    tensors = []
    for cache in caches:
        assert isinstance(cache, LayerCache)
        blocks, index_blocks = (cache.blocks, cache.index_blocks) if isinstance(cache, SplitCache) else [ALL_BLOCKS] * 2
        tensors += [(cache.keys, blocks), (cache.values, blocks)]
        tensors += [] if cache.index_keys is None else [(cache.index_keys, index_blocks)]
    return tensors


def held_bytes(tensors: Sequence[Tensor], splits: Sequence[BlockSplit]) -> list[int]:
    """What a rank holds of a page, for each residue of the pool's stride."""
    residues = range(math.lcm(*(split.stride for split in splits)))
    return [
        sum(it[0].nbytes for it, split in zip(tensors, splits, strict=True) if split.holds(page)) for page in residues
    ]
