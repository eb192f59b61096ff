"""The bounded part of the sparse layers' keys and values that is on the device.

A slot holds one page of one layer, and all layers share one pool. A page is written back once a lower tier has its
block, and its slots may then be reused at no cost. Until then it is open, and an evicted slot spills to host memory.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farspan.kernels.specs import LayerCache
from farspan.model_worker.offload.pages import copy_in, rows_of

Ints = NDArray[np.int64]

Source = Callable[[int, Sequence[bytes], Sequence[int]], list[bool]]
"""Reads a layer of some blocks into some slots, and tells which it found."""


class ResidentPool:
    """An LRU pool of slots. Slot 0 is zeros, and stands in a block table for every block that is not selected."""

    def __init__(self, cache: LayerCache, num_layers: int, num_pages: int) -> None:
        self.cache = cache
        self.capacity = len(cache.keys) - 1
        self.num_layers = num_layers
        self.keys, self.values = rows_of(cache.keys), rows_of(cache.values)
        self.keys[0] = self.values[0] = 0
        self.written_back: dict[int, bytes] = {}  # the hashes of those pages
        self.source: Source = lambda layer, hashes, slots: [False] * len(slots)
        self.on_clear: Callable[[bytes], None] = lambda block_hash: None
        self.num_hits = self.num_misses = 0
        self.fetch_seconds = 0.0
        self.lost: set[int] = set()  # pages that the source did not have
        self._slot_of = np.zeros((num_layers, num_pages), np.int64)  # 0 for none
        self._empty = list(range(self.capacity, 0, -1))
        self._owners: OrderedDict[int, tuple[int, int]] = OrderedDict()  # each slot's layer and page; next victim first
        self._spilled: dict[tuple[int, int], Tensor] = {}

    def for_writing(self, layer: int, pages: Ints) -> Ints:
        """The slots of distinct pages, at most `capacity`. They are valid until the next call."""
        return self._bring(layer, pages)[0]

    def for_reading(self, layer: int, pages: Ints, is_scan: bool) -> Ints:
        """As `for_writing`. What a scan fetches is evicted first, so that it leaves the other layers' slots alone."""
        slots, fetched = self._bring(layer, pages)
        self.num_hits += len(pages) - len(fetched)
        self.num_misses += len(fetched)
        for slot in fetched if is_scan else ():
            self._owners.move_to_end(slot, last=False)
        return slots

    def is_whole(self, page: int) -> bool:
        """Whether every layer of the page has a slot."""
        return bool(self._slot_of[:, page].all())

    def rows(self, page: int) -> list[Tensor]:
        """The keys and values of an open page that is full, layer by layer."""
        rows = []
        for layer, slot in enumerate(self._slot_of[:, page].tolist()):
            rows += [self.keys[slot], self.values[slot]] if slot else [self._spilled[layer, page].to(self.keys.device)]
        return rows

    def mark_written_back(self, page: int, block_hash: bytes) -> None:
        self.written_back[page] = block_hash
        self._drop_spills(page)

    def clear(self, page: int) -> None:
        """The page is to hold another block."""
        if (block_hash := self.written_back.pop(page, None)) is not None:
            self.on_clear(block_hash)
        self._drop_spills(page)
        for slot in filter(None, self._slot_of[:, page].tolist()):
            del self._owners[slot]
            self._empty.append(slot)
        self._slot_of[:, page] = 0

    def _drop_spills(self, page: int) -> None:
        for layer in range(self.num_layers if self._spilled else 0):
            self._spilled.pop((layer, page), None)

    def _bring(self, layer: int, pages: Ints) -> tuple[Ints, list[int]]:
        """The pages' slots, and those among them that are new."""
        assert len(pages) <= self.capacity
        slots = self._slot_of[layer, pages]
        for slot in filter(None, slots.tolist()):
            self._owners.move_to_end(slot)
        if slots.all():
            return slots, []
        began, absent = time.monotonic(), pages[slots == 0].tolist()
        new_slots = [self._take_slot(layer, page) for page in absent]
        wanted = {}
        for page, slot in zip(absent, new_slots, strict=True):
            if page in self.written_back:
                wanted[page] = slot
            elif (layer, page) in self._spilled:
                copy_in(self._spilled.pop((layer, page)), [self.keys[slot], self.values[slot]])
        if wanted:
            found = self.source(layer, [self.written_back[page] for page in wanted], list(wanted.values()))
            self.lost.update(page for page, is_found in zip(wanted, found, strict=True) if not is_found)
        self.fetch_seconds += time.monotonic() - began
        return self._slot_of[layer, pages], new_slots

    def _take_slot(self, layer: int, page: int) -> int:
        if self._empty:
            slot = self._empty.pop()
        else:
            slot, owner = self._owners.popitem(last=False)
            self._slot_of[owner] = 0
            if owner[1] not in self.written_back:
                self._spilled[owner] = torch.cat([self.keys[slot], self.values[slot]]).cpu()
        self._owners[slot] = layer, page
        self._slot_of[layer, page] = slot
        return slot
