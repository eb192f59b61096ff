"""Processed files by content, since every turn of a conversation sends its media again."""

import threading
from collections import OrderedDict
from hashlib import sha256

from farspan.services.preprocessor.media.processor import Cost, Expansion, MediaFile

_CAPACITY_BYTES = 512 << 20  # over twice what a request may hold, so a long conversation does not evict itself
_ENTRY_BYTES = 1024

Entry = tuple[Cost, Expansion]


def cache_key(tenant: bytes, file: MediaFile) -> bytes:
    """Tenants share nothing, so that no reply's speed tells one what another has sent."""
    key = sha256(repr((tenant, file.kind, file.detail, file.fps)).encode())
    key.update(file.data)
    return key.digest()


class MediaCache:
    """Evicts the least recently used. Safe to use from several threads."""

    def __init__(self, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        self._free_bytes = capacity_bytes
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Entry | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, entry: Entry) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = entry
                self._free_bytes -= _size(entry)
            while self._free_bytes < 0:
                self._free_bytes += _size(self._entries.popitem(last=False)[1])


def _size(entry: Entry) -> int:
    return entry[0].pixel_bytes + _ENTRY_BYTES
