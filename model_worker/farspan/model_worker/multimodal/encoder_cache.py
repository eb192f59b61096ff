"""Runs the tower for the placeholders that a step computes, and keeps its output by content."""

import math
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from farspan.model_worker.multimodal.item import Encoder, MediaItem, RemotePixels
from farspan.model_worker.scheduling.sequence import Media

CACHE_BYTES = 256 << 20
_PREFETCH_BYTES = 32 << 20  # of pixels, beyond those that the next chunk may need


class MediaEmbedder:
    """The vision tower with an LRU cache of its outputs. Its costs are in units of `multiplications_per_token`."""

    def __init__(self, encoder: Encoder, multiplications_per_token: int, cache_bytes: int = CACHE_BYTES) -> None:
        self.encoder = encoder
        self._multiplications_per_token = multiplications_per_token
        self._room = cache_bytes
        self._outputs: OrderedDict[bytes, Tensor] = OrderedDict()  # oldest first; `make gpu-check` has no cachetools

    def place(self, items: Sequence[MediaItem], num_prompt_tokens: int, root_hash: bytes) -> "PromptMedia":
        """Raises `ValueError` for items that do not fit the tower or the prompt. `root_hash` keeps tenants apart."""
        end = 0
        for number, item in enumerate(items):
            try:
                num_tokens = self.encoder.num_tokens(item)
            except ValueError as error:
                raise ValueError(f"media[{number}]: {error}") from None
            if num_tokens != (num_places := len(item.run_starts) * item.run_length) or not num_tokens:
                raise ValueError(f"media[{number}] gives {num_tokens} tokens, and has {num_places} placeholders")
            if not item.digest:
                raise ValueError(f"media[{number}] has no digest")
            for start in item.run_starts:
                if start < end or start + item.run_length > num_prompt_tokens:
                    raise ValueError(f"media[{number}] has placeholders that are out of order or outside the prompt")
                end = start + item.run_length
        return PromptMedia(self, items, root_hash)

    def cached(self, key: bytes) -> Tensor | None:
        if key in self._outputs:
            self._outputs.move_to_end(key)
        return self._outputs.get(key)

    def cost(self, key: bytes, item: MediaItem) -> float:
        return 0.0 if key in self._outputs else self.encoder.multiplications(item) / self._multiplications_per_token

    def output(self, key: bytes, item: MediaItem) -> Tensor:
        if (cached := self.cached(key)) is not None:
            return cached
        output = self._outputs[key] = self.encoder.encode(item)
        self._room -= output.nbytes
        while self._room < 0:
            self._room += self._outputs.popitem(last=False)[1].nbytes
        return output


class PromptMedia(Media):
    """One prompt's items. It holds the output of an item that a chunk cuts through, so that the tower runs once."""

    def __init__(self, embedder: MediaEmbedder, items: Sequence[MediaItem], root_hash: bytes) -> None:
        self._embedder = embedder
        self._items = items
        self._root_hash = root_hash
        self._cut: dict[MediaItem, Tensor] = {}
        self._held: dict[MediaItem, Tensor | MediaItem] = {}  # a remote item's output, or the item with its pixels

    def is_ready(self, start: int, end: int) -> bool:
        """Holds what these tokens' remote items need, since other requests may evict it before the step reads it."""
        held, self._held, is_ready, ahead_bytes = self._held, {}, True, 0
        for item in self._items[bisect_right(self._items, start, key=lambda item: item.end) :]:
            if not (is_needed := item.run_starts[0] < end):
                ahead_bytes += math.prod(item.pixels.shape)
            if ahead_bytes > _PREFETCH_BYTES:
                break
            if isinstance(item.pixels, RemotePixels) and item not in self._cut:
                found = held[item] if item in held else self._find(item, item.pixels)
                if is_needed and found is None:
                    is_ready = False
                elif is_needed and found is not None:
                    self._held[item] = found
        return is_ready

    def _find(self, item: MediaItem, remote: RemotePixels) -> Tensor | MediaItem | None:
        if (output := self._embedder.cached(self._root_hash + item.digest)) is not None:
            return output
        remote.request()
        return None if (pixels := remote.array) is None else replace(item, pixels=pixels)

    def encoder_costs(self, start: int, end: int) -> Iterator[tuple[int, float]]:
        for item in self._between(start, end):
            is_encoded = item in self._cut or isinstance(self._held.get(item), Tensor)
            if not is_encoded and (cost := self._embedder.cost(self._root_hash + item.digest, item)):
                yield max(start, item.run_starts[0]), cost

    def embeddings(self, start: int, end: int) -> list[tuple[int, Tensor]]:
        pieces, cut, self._cut = [], self._cut, {}
        for item in self._between(start, end):
            output = cut[item] if item in cut else self._output(item)
            for run_start, rows in zip(item.run_starts, output.split(item.run_length), strict=True):
                first, last = max(start, run_start), min(end, run_start + item.run_length)
                if first < last:
                    pieces.append((first, rows[first - run_start : last - run_start]))
            if item.end > end:
                self._cut[item] = output
        return pieces

    def _output(self, item: MediaItem) -> Tensor:
        if isinstance(item.pixels, RemotePixels):
            item.pixels.release()
        source = self._held.pop(item, item)
        return source if isinstance(source, Tensor) else self._embedder.output(self._root_hash + item.digest, source)

    def _between(self, start: int, end: int) -> Sequence[MediaItem]:
        first = bisect_right(self._items, start, key=lambda item: item.end)
        return self._items[first : bisect_left(self._items, end, first, key=lambda item: item.run_starts[0])]
