"""Reads a request's media in two passes: headers first, so that nothing is decoded for a refused request."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

from farspan.services.preprocessor.byte_cache import ByteCache
from farspan.services.preprocessor.media.limits import LIMITS, MAX_REQUEST_PIXEL_BYTES, Kind, MediaTooLarge
from farspan.services.preprocessor.media.parts import MediaPart
from farspan.services.preprocessor.media.processor import Cost, Expansion, MediaProcessor, Plan
from farspan.services.preprocessor.time_slice import check_time

EAGER_BYTES = 16 << 20  # of new pixels that go with a prompt, which spares the worker asking for them
_PIXEL_CACHE_BYTES = MAX_REQUEST_PIXEL_BYTES * 5 // 4  # so that the largest request does not evict itself
_LAYOUT_CACHE_BYTES = 64 << 20
_BYTES_PER_ITEM = 1024


@dataclass(frozen=True, slots=True)
class PlannedPart:
    part: MediaPart
    cost: Cost
    plan: Plan | None  # None for a file that has been seen before
    key: bytes  # of the file, its settings and its tenant


class MediaReader:
    """Decodes media files, and caches them by content, since each turn sends a conversation's again. Thread-safe.

    A file's layout (its markup, and its items without their pixels) is all that a prompt needs, and is kept for long.
    Keys and digests cover the tenant, so that timing cannot tell one tenant what another has sent.
    """

    def __init__(self, processor: MediaProcessor) -> None:
        self._processor = processor
        self._layouts = ByteCache[tuple[Cost, Expansion]](
            _LAYOUT_CACHE_BYTES, lambda it: len(it[1].markup) + _BYTES_PER_ITEM * len(it[1].items)
        )
        self.pixels = ByteCache[bytes](_PIXEL_CACHE_BYTES, len)  # by an item's digest

    def plan(self, parts: Sequence[MediaPart], tenant: bytes | None) -> list[PlannedPart]:
        """Reads each part's header and checks the limits. With no tenant, the caches are not used."""
        planned, pixel_bytes = [], 0
        decoded_pixels: Counter[Kind] = Counter()
        for part in parts:
            check_time()
            with part.as_request_error():
                file = part.read()
                key = b"" if tenant is None else sha256(tenant + file.digest()).digest()
                if layout := self._layouts.get(key):
                    plan, cost = None, layout[0]
                else:
                    plan = self._processor.plan(file)
                    cost = plan.cost
                pixel_bytes += cost.pixel_bytes
                decoded_pixels[part.kind] += cost.decoded_pixels
                if pixel_bytes > MAX_REQUEST_PIXEL_BYTES:
                    raise MediaTooLarge(
                        f"takes the request's resized pixels over the limit of {MAX_REQUEST_PIXEL_BYTES >> 20:,} MiB; "
                        "send fewer files, or lower their detail, max_long_side_pixel or fps"
                    )
                if decoded_pixels[part.kind] > (limit := LIMITS[part.kind].decoded_pixels):
                    raise MediaTooLarge(
                        f"takes the request's {part.kind}s over the limit of {limit:,} pixels to decode"
                    )
            planned.append(PlannedPart(part, cost, plan, key))
        return planned

    def expand(self, planned: Sequence[PlannedPart], tenant: bytes | None, defers_pixels: bool) -> Iterator[Expansion]:
        """With `defers_pixels`, only the first few new files come with their pixels."""
        room = EAGER_BYTES
        for each in planned:
            if not defers_pixels:
                yield self.decode(each, tenant)
            elif layout := self._layouts.get(each.key):
                yield layout[1]
            else:
                expansion = self.decode(each, tenant)
                room -= each.cost.pixel_bytes
                yield expansion if room >= 0 else _layout_of(expansion)

    def decode(self, planned: PlannedPart, tenant: bytes | None) -> Expansion:
        """A file with its pixels, from the cache if they are all there."""
        check_time()
        if layout := self._layouts.get(planned.key):
            items = [replace(item, pixels=self.pixels.get(item.digest) or b"") for item in layout[1].items]
            if all(item.pixels for item in items):
                return replace(layout[1], items=items)
        with planned.part.as_request_error():
            expansion = (planned.plan or self._processor.plan(planned.part.read())).expand()
        if tenant is None:
            return _layout_of(expansion)
        items = [replace(item, digest=sha256(tenant + item.digest).digest()) for item in expansion.items]
        for item in items:
            self.pixels.put(item.digest, item.pixels)
        expansion = replace(expansion, items=items)
        self._layouts.put(planned.key, (planned.cost, _layout_of(expansion)))
        return expansion


def _layout_of(expansion: Expansion) -> Expansion:
    return replace(expansion, items=[replace(item, pixels=b"") for item in expansion.items])
