"""A request's media items, and the pixels that the gateway sends after them."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from farspan.model_worker.multimodal.item import MediaItem, RemotePixels
from farspan.protos.v1 import media_pb2


class RequestMedia:
    def __init__(self, messages: Iterable[media_pb2.MediaItem], ask_for: Callable[[int], object]) -> None:
        """`ask_for` takes an item's index. Raises `ValueError` for an item whose pixels do not have its shape."""
        self.items: list[MediaItem] = []
        known: dict[tuple[bytes, tuple[int, ...]], NDArray[np.uint8] | RemotePixels] = {}
        for index, message in enumerate(messages):
            shape, data = (message.num_frames, message.height, message.width, 3), message.pixels
            if data or not math.prod(shape):
                known[message.digest, shape] = _shaped(data, shape, index)
            pixels = known.setdefault((message.digest, shape), RemotePixels(shape, partial(ask_for, index)))
            self.items.append(MediaItem(message.digest, pixels, tuple(message.run_starts), message.run_length))

    def receive(self, index: int, data: bytes) -> None:
        """Raises `ValueError` as above. Pixels that were not asked for are ignored."""
        pixels = self.items[index].pixels if index < len(self.items) else None
        if isinstance(pixels, RemotePixels) and pixels.is_requested:
            pixels.array = _shaped(data, pixels.shape, index)


def _shaped(data: bytes, shape: tuple[int, ...], index: int) -> NDArray[np.uint8]:
    if len(data) != math.prod(shape) or not data:
        raise ValueError(f"media[{index}] has {len(data)} bytes of pixels for the shape {list(shape)}")
    return np.frombuffer(data, np.uint8).reshape(shape)
