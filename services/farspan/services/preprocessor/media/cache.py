"""Processed files by content, since every turn of a conversation sends its media again."""

from hashlib import sha256

from farspan.services.preprocessor.byte_cache import ByteCache
from farspan.services.preprocessor.media.processor import Cost, Expansion, MediaFile

_CAPACITY_BYTES = 512 << 20  # over twice what a request may hold, so a long conversation does not evict itself
_ENTRY_BYTES = 1024


def cache_key(tenant: bytes, file: MediaFile) -> bytes:
    """Tenants share nothing, so that no reply's speed tells one what another has sent."""
    key = sha256(repr((tenant, file.kind, file.detail, file.fps)).encode())
    key.update(file.data)
    return key.digest()


class MediaCache(ByteCache[tuple[Cost, Expansion]]):
    def __init__(self, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        super().__init__(capacity_bytes, lambda entry: entry[0].pixel_bytes + _ENTRY_BYTES)
