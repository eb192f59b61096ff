"""Which block each buffer in host memory holds."""

from collections import Counter, OrderedDict
from collections.abc import Sequence


class HostTier:
    """An LRU cache of host buffers. A block stays while it is pinned, and then until its buffer is needed.

    Without `retains`, the buffers only carry blocks to the disk, and one is emptied as soon as it is unpinned.
    With a `stride`, as the block pool's, a page gets a buffer of its own residue, so their sizes may differ.
    """

    def __init__(self, num_buffers: int, retains: bool = True, stride: int = 1) -> None:
        self.num_buffers, self.stride = num_buffers, stride
        self.retains = retains
        self.buffer_of: dict[bytes, int] = {}
        self._empty = [list(reversed(range(residue, num_buffers, stride))) for residue in range(stride)]
        self._evictable = [OrderedDict[bytes, None]() for _ in range(stride)]  # next victim first
        self._pins: Counter[bytes] = Counter()
        self._changed: set[bytes] | None = None

    @property
    def num_unpinned(self) -> int:
        """Of the residue that has fewest, so that `add` can take any that many blocks."""
        return min(len(empty) + len(evictable) for empty, evictable in zip(self._empty, self._evictable, strict=True))

    def add(self, block_hash: bytes, page: int = 0) -> int | None:
        """Pin a new block, and return the buffer to fill with it. None if every buffer is pinned."""
        if empty := self._empty[page % self.stride]:
            buffer = empty.pop()
        elif evictable := self._evictable[page % self.stride]:
            victim, _ = evictable.popitem(last=False)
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
            self._evictable[buffer % self.stride].pop(block_hash, None)
            self._pins[block_hash] += 1
        return buffer

    def unpin(self, block_hash: bytes) -> None:
        self._pins[block_hash] -= 1
        if self._pins[block_hash] == 0:
            del self._pins[block_hash]
            residue = self.buffer_of[block_hash] % self.stride
            if self.retains:
                self._evictable[residue][block_hash] = None
            else:
                self._empty[residue].append(self.buffer_of.pop(block_hash))

    def touch(self, hashes: Sequence[bytes]) -> None:
        """Mark a sequence's blocks as used, so that its tail goes first."""
        for block_hash in reversed(hashes):
            if block_hash in self.buffer_of and block_hash not in self._pins:
                self._evictable[self.buffer_of[block_hash] % self.stride].move_to_end(block_hash)

    def take_changes(self) -> set[bytes]:
        """The blocks that came or went since the last call. The first call gives every block."""
        changed, self._changed = set(self.buffer_of) if self._changed is None else self._changed, set()
        return changed

    def _record_change(self, block_hash: bytes) -> None:
        if self.retains and self._changed is not None:
            self._changed.add(block_hash)
