"""What one layer keeps in the KV cache."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import blocks_for


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """The cache of a layer that keeps every token."""

    values_per_token: int
    sparse_values_per_token: int = 0  # those of them that are read only for selected blocks, and so may be offloaded
    stride: int = 1  # under context parallelism, a rank keeps one block in this many


@dataclass(frozen=True, slots=True)
class BoundedSpec:
    """The cache of a layer that needs a bounded part of the past: a sliding window, or a recurrent state.

    Such layers have a pool and a block table of their own. A state's page holds the state after the last computed token
    of its block, so a full block's page is a snapshot, and a state is a window that looks back one token.
    """

    lookback: int  # the tokens before a new one whose pages it reads
    values_per_token: int = 0  # of a window
    state_bytes: int = 0
    values_per_draft: int = 0  # what a state's page keeps of each draft token, until it is accepted

    @property
    def is_recurrent(self) -> bool:
        return self.state_bytes > 0

    @property
    def pages_per_sequence(self) -> int:
        """What a decode holds: the page that it writes, and those from which it could resume at its last block edge."""
        return blocks_for(self.lookback) + 1

    def blocks_to_resume(self, num_blocks: int) -> range:
        """Those whose pages a sequence needs in order to go on after `num_blocks` blocks."""
        return range(max(0, num_blocks * BLOCK_SIZE - self.lookback) // BLOCK_SIZE, num_blocks)

    def last_resume_point(self, start: int, stop: int, has_page: Callable[[int], bool]) -> range | None:
        """The blocks that a sequence with `start` blocks lacks to go on as late as it can, up to `stop`.

        They end at that point, and `has_page` is true of each. None if there is no such point.
        """
        for point in range(stop, start, -1):
            needed = range(max(start, self.blocks_to_resume(point).start), point)  # it holds any earlier ones
            if all(map(has_page, reversed(needed))):
                return needed
        return None

    def pages_in_flight(self, max_step_tokens: int) -> int:
        """The further pages that a prefill holds while two of its steps overlap."""
        return 2 * (2 if self.is_recurrent else blocks_for(max_step_tokens) + 1)


AnyCacheSpec = CacheSpec | BoundedSpec


def pool_stride(specs: Iterable[AnyCacheSpec]) -> int:
    """The stride of the `BlockPool` that these layers share."""
    return math.lcm(*(spec.stride for spec in specs if isinstance(spec, CacheSpec)))


def joint_bounded_spec(specs: Iterable[AnyCacheSpec]) -> BoundedSpec | None:
    """All of a model's bounded layers as one, since they share their pages' numbers. None if it has none."""
    bounded = [spec for spec in specs if isinstance(spec, BoundedSpec)]
    if not bounded:
        return None
    assert len({spec.is_recurrent for spec in bounded}) == 1, "windows and states cannot share a block table"
    sizes = zip(*((it.values_per_token, it.state_bytes, it.values_per_draft) for it in bounded), strict=True)
    return BoundedSpec(max(spec.lookback for spec in bounded), *map(sum, sizes))
