"""Reads a request's media in two rounds: every header first, so that nothing is decoded for one that is refused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from farspan.services.preprocessor.media.cache import MediaCache, cache_key
from farspan.services.preprocessor.media.limits import LIMITS, MAX_REQUEST_PIXEL_BYTES, Kind, MediaTooLarge
from farspan.services.preprocessor.media.parts import MediaPart
from farspan.services.preprocessor.media.processor import Checkpoint, Expansion, MediaFile, MediaProcessor, Plan


@dataclass(frozen=True, slots=True)
class PlannedPart:
    part: MediaPart
    plan: Plan
    key: bytes | None  # in the cache
    is_cached: bool


class MediaReader:
    """Safe to use from several threads."""

    def __init__(self, processor: MediaProcessor, cache: MediaCache | None = None) -> None:
        self._processor = processor
        self._cache = cache or MediaCache()

    def plan(self, parts: Sequence[MediaPart], tenant: bytes | None, checkpoint: Checkpoint) -> list[PlannedPart]:
        """Checks the limits. With no tenant, the cache is left alone."""
        planned, pixel_bytes = [], 0
        decoded_pixels: Counter[Kind] = Counter()
        for part in parts:
            checkpoint()
            with part.blamed():
                file = MediaFile(part.kind, part.read(), part.source.detail, part.fps)
                key = None if tenant is None else cache_key(tenant, file)
                cached = self._cached_plan(key)
                plan = cached or self._processor.plan(file)
                pixel_bytes += plan.cost.pixel_bytes
                decoded_pixels[part.kind] += plan.cost.decoded_pixels
                if pixel_bytes > MAX_REQUEST_PIXEL_BYTES:
                    raise MediaTooLarge(
                        f"takes the request's resized pixels over the limit of {MAX_REQUEST_PIXEL_BYTES >> 20} MiB; "
                        "send fewer files, or lower their detail or fps"
                    )
                if decoded_pixels[part.kind] > (limit := LIMITS[part.kind].decoded_pixels):
                    raise MediaTooLarge(
                        f"takes the request's {part.kind}s over the limit of {limit:,} pixels to decode"
                    )
            planned.append(PlannedPart(part, plan, key, cached is not None))
        return planned

    def expand(self, planned: PlannedPart, checkpoint: Checkpoint) -> Expansion:
        checkpoint()
        with planned.part.blamed():
            expansion = (self._cached_plan(planned.key) or planned.plan).expand(checkpoint)
        if planned.key is not None:
            self._cache.put(planned.key, (planned.plan.cost, expansion))
        return expansion

    def _cached_plan(self, key: bytes | None) -> Plan | None:
        entry = None if key is None else self._cache.get(key)
        return None if entry is None else Plan(entry[0], lambda checkpoint: entry[1])
