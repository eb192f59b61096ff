"""What the connector needs of the tiers below the device. No method waits for a disk."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from farspan.kv_store.tiers.pool import Holdings
from farspan.kv_store.tiers.stats import TierStats

_RATE_LASTS_S = 60.0  # a tier that was too slow is tried again after this

CacheGroup = Literal["full", "bounded"]
"""The layers that share a block table: those that keep every token, or those with a window or a state."""

Lookup = Callable[[], bytearray | None]
"""Gives the bits of the tiers that hold each block, or None while it is too early to say."""


@dataclass(slots=True)
class TransferRate:
    """How long a block has lately taken to arrive."""

    seconds_per_block: float = 0.0
    measured_at: float = -math.inf

    def estimate(self) -> float:
        return self.seconds_per_block if time.monotonic() < self.measured_at + _RATE_LASTS_S else 0.0

    def record(self, seconds: float, num_blocks: int) -> None:
        if num_blocks:
            latest = seconds / num_blocks
            self.seconds_per_block, self.measured_at = ((self.estimate() or latest) + latest) / 2, time.monotonic()


class Restore(Protocol):
    """Consecutive blocks on their way back. Until it is finished, the host tier keeps those that it has."""

    @property
    def is_over(self) -> bool:
        """As of the last `poll`. One that takes far too long is over too."""

    def start(self, pages: Sequence[int], recompute_s: float) -> None: ...

    def finish(self) -> int:
        """Stop it. Returns how many leading pages hold their blocks. No page is written afterwards."""


class LowerTiers(Holdings, Protocol):
    @property
    def is_partly_resident(self) -> bool:
        """Whether pages hold only part of their blocks, so that running sequences rely on what is stored."""

    @property
    def has_host(self) -> bool: ...

    @property
    def has_disk(self) -> bool: ...

    @property
    def room(self) -> int:
        """The blocks that `store` can take now."""

    @property
    def is_busy(self) -> bool: ...

    @property
    def last_disk_error(self) -> str:
        """Its cause, or "" if there has been none."""

    def poll(self) -> None:
        """Catch up with the work in the background."""

    def wait(self) -> None:
        """Until some of that work ends, or for a moment."""

    def store(self, blocks: Mapping[int, bytes], is_new: bool) -> None:
        """Copy pages down, under their hashes. Only new blocks go to the disk."""

    def touch(self, hashes: Sequence[bytes]) -> None:
        """Mark a sequence's blocks as used."""

    def locate(self, hashes: Sequence[bytes]) -> Lookup: ...

    def restore_seconds(self, tiers: Sequence[int]) -> float:
        """An estimate for blocks in these tiers. It is 0 until there is a recent measurement."""

    def new_restore(self, hashes: Sequence[bytes]) -> Restore: ...

    def take_fetch_seconds(self) -> float:
        """The time that steps have spent fetching since the last call."""

    def stats(self) -> TierStats: ...
