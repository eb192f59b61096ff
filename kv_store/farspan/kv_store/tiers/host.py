"""Which block each buffer in host memory holds."""

from collections import Counter, OrderedDict
from collections.abc import Sequence


class HostTier:
    """An LRU cache of host buffers. A block stays while it is pinned, and then until its buffer is needed.

    Without `retains`, the buffers only carry blocks to the disk, and one is emptied as soon as it is unpinned.
    """

    def __init__(self, num_buffers: int, retains: bool = True) -> None:
        self.num_buffers = num_buffers
        self.retains = retains
        self.buffer_of: dict[bytes, int] = {}
        self._empty = list(reversed(range(num_buffers)))
        self._evictable: OrderedDict[bytes, None] = OrderedDict()  # next victim first
        self._pins: Counter[bytes] = Counter()
        self._changed: set[bytes] | None = None

    @property
    def num_unpinned(self) -> int:
        return self.num_buffers - len(self._pins)

    def add(self, block_hash: bytes) -> int | None:
        """Pin a new block, and return the buffer to fill with it. None if every buffer is pinned."""
        if self._empty:
            buffer = self._empty.pop()
        elif self._evictable:
            victim, _ = self._evictable.popitem(last=False)
            buffer = self.buffer_of.pop(victim)
            self._record_change(victim)
        else:
            return None
        self.buffer_of[block_hash] = buffer
        self._pins[block_hash] = 1
        self._record_change(block_hash)
        return buffer

    def pin(self, block_hash: bytes) -> int | None:
        """The block's buffer, if it has one."""
        buffer = self.buffer_of.get(block_hash)
        if buffer is not None:
            self._evictable.pop(block_hash, None)
            self._pins[block_hash] += 1
        return buffer

    def unpin(self, block_hash: bytes) -> None:
        self._pins[block_hash] -= 1
        if self._pins[block_hash] == 0:
            del self._pins[block_hash]
            if self.retains:
                self._evictable[block_hash] = None
            else:
                self._empty.append(self.buffer_of.pop(block_hash))

    def touch(self, hashes: Sequence[bytes]) -> None:
        """Mark a sequence's blocks as used, so that its tail goes first."""
        for block_hash in reversed(hashes):
            if block_hash in self._evictable:
                self._evictable.move_to_end(block_hash)

    def take_changes(self) -> set[bytes]:
        """The blocks that came or went since the last call. The first call gives every block."""
        changed, self._changed = set(self.buffer_of) if self._changed is None else self._changed, set()
        return changed

    def _record_change(self, block_hash: bytes) -> None:
        if self.retains and self._changed is not None:
            self._changed.add(block_hash)
