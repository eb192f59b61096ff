"""A worker's copy of its entries in the prefix index, and the changes not yet sent to each reader."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from farspan.kv_store.index.memory import KEY_BYTES
from farspan.protos.v1.worker_pb2 import BlockChanges

MAX_KEYS_PER_MESSAGE = 2048  # Redis serves nobody else while it applies one, and its Lua unpacks 8,000 values at most


class BlockLedger:
    """The tiers that hold each of a worker's blocks.

    The last `max_evicted` evicted blocks keep an entry with no tier, so that a miss can be explained.
    """

    def __init__(self, max_evicted: int) -> None:
        self._max_evicted = max_evicted
        self._tiers: dict[bytes, int] = {}
        self._evicted: OrderedDict[bytes, None] = OrderedDict()  # oldest first
        self._feeds: list[BlockFeed] = []

    def record(self, changes: Mapping[bytes, int]) -> None:
        """Update the tiers of some blocks, by hash."""
        keys = []
        for block_hash, tiers in changes.items():
            keys.append(key := block_hash[:KEY_BYTES])
            self._tiers[key] = tiers
            self._evicted.pop(key, None)
            if not tiers:
                self._evicted[key] = None
        while len(self._evicted) > self._max_evicted:
            key, _ = self._evicted.popitem(last=False)
            del self._tiers[key]
            keys.append(key)
        for feed in self._feeds:
            feed.mark(keys)

    @contextmanager
    def follow(self, wake: Callable[[], None]) -> Iterator["BlockFeed"]:
        """A feed that begins with every entry. `wake` is called when it has more."""
        feed = BlockFeed(self._tiers, wake)
        self._feeds.append(feed)
        try:
            yield feed
        finally:
            self._feeds.remove(feed)


class BlockFeed:
    """The changes not yet sent to one reader.

    Changes to a block are merged, and a reader that falls far behind gets a new snapshot, so the backlog is bounded.
    """

    def __init__(self, tiers: Mapping[bytes, int], wake: Callable[[], None]) -> None:
        self._tiers = tiers
        self._wake = wake
        self._unsent: OrderedDict[bytes, None] = OrderedDict()
        self._starts_over = True

    @property
    def has_updates(self) -> bool:
        return self._starts_over or bool(self._unsent)

    def mark(self, keys: list[bytes]) -> None:
        if not self._starts_over:
            self._unsent.update(dict.fromkeys(keys))
        if len(self._unsent) > 2 * len(self._tiers) + MAX_KEYS_PER_MESSAGE:
            self.start_over()
        self._wake()

    def start_over(self) -> None:
        """Send every entry again, for a reader that has lost its copy."""
        self._starts_over = True
        self._unsent.clear()

    def take(self) -> BlockChanges:
        reset, self._starts_over = self._starts_over, False
        if reset:
            self._unsent = OrderedDict.fromkeys(self._tiers)
        keys = [self._unsent.popitem(last=False)[0] for _ in range(min(len(self._unsent), MAX_KEYS_PER_MESSAGE))]
        present = [key for key in keys if key in self._tiers]
        return BlockChanges(
            reset=reset,
            keys=b"".join(present),
            tiers=bytes([self._tiers[key] for key in present]),
            forgotten_keys=b"".join([key for key in keys if key not in self._tiers]),
        )
