"""Reads a request's media in two passes: headers first, so that nothing is decoded for a refused request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from farspan.services.preprocessor.byte_cache import ByteCache
from farspan.services.preprocessor.media.limits import LIMITS, MAX_REQUEST_PIXEL_BYTES, Kind, MediaTooLarge
from farspan.services.preprocessor.media.parts import MediaPart
from farspan.services.preprocessor.media.processor import CancelCheck, Cost, Expansion, MediaFile, MediaProcessor, Plan

_CACHE_BYTES = MAX_REQUEST_PIXEL_BYTES * 5 // 4  # so that the longest conversation does not evict itself
_ENTRY_BYTES = 1024


@dataclass(frozen=True, slots=True)
class PlannedPart:
    part: MediaPart
    plan: Plan
    key: bytes | None  # in the cache
    is_cached: bool


class MediaReader:
    """Decodes media files, and caches them by content, since each turn sends a conversation's again. Thread-safe."""

    def __init__(self, processor: MediaProcessor) -> None:
        self._processor = processor
        self._cache = ByteCache[tuple[Cost, Expansion]](_CACHE_BYTES, lambda it: it[0].pixel_bytes + _ENTRY_BYTES)

    def plan(self, parts: Sequence[MediaPart], tenant: bytes | None, check_cancelled: CancelCheck) -> list[PlannedPart]:
        """Reads each part's header and checks the limits. With no tenant, the cache is not used."""
        planned, pixel_bytes = [], 0
        decoded_pixels: Counter[Kind] = Counter()
        for part in parts:
            check_cancelled()
            with part.as_request_error():
                file = part.read()
                key = None if tenant is None else _cache_key(tenant, file)
                cached = self._cached_plan(key)
                plan = cached or self._processor.plan(file)
                pixel_bytes += plan.cost.pixel_bytes
                decoded_pixels[part.kind] += plan.cost.decoded_pixels
                if pixel_bytes > MAX_REQUEST_PIXEL_BYTES:
                    raise MediaTooLarge(
                        f"takes the request's resized pixels over the limit of {MAX_REQUEST_PIXEL_BYTES >> 20:,} MiB; "
                        "send fewer files, or lower their detail, max_long_side_pixel or fps"
                    )
                if decoded_pixels[part.kind] > (limit := LIMITS[part.kind].decoded_pixels):
                    raise MediaTooLarge(
                        f"takes the request's {part.kind}s over the limit of {limit:,} pixels to decode"
                    )
            planned.append(PlannedPart(part, plan, key, cached is not None))
        return planned

    def expand(self, planned: PlannedPart, check_cancelled: CancelCheck) -> Expansion:
        check_cancelled()
        with planned.part.as_request_error():
            expansion = (self._cached_plan(planned.key) or planned.plan).expand(check_cancelled)
        if planned.key is not None:
            self._cache.put(planned.key, (planned.plan.cost, expansion))
        return expansion

    def _cached_plan(self, key: bytes | None) -> Plan | None:
        entry = None if key is None else self._cache.get(key)
        return None if entry is None else Plan(entry[0], lambda check_cancelled: entry[1])


def _cache_key(tenant: bytes, file: MediaFile) -> bytes:
    """A key that covers the tenant, so that timing cannot tell one tenant what another has sent."""
    return sha256(tenant + file.digest()).digest()
