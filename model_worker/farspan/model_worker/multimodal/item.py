"""One pass of a vision tower, and what the engine asks of a tower."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from farspan.kv_store.block_hash import MediaSpan

if TYPE_CHECKING:
    from torch import Tensor

    from farspan.protos.v1 import media_pb2


@dataclass(frozen=True, slots=True, eq=False)
class MediaItem:
    """An image, a tile of one, or a segment of a video. The tower's output fills its runs of placeholders in order."""

    digest: bytes
    pixels: NDArray[np.uint8]  # [frames, height, width, 3], perhaps read-only
    run_starts: tuple[int, ...]  # positions in the prompt, ascending
    run_length: int

    @property
    def end(self) -> int:
        return self.run_starts[-1] + self.run_length

    def spans(self) -> list[MediaSpan]:
        return [MediaSpan(start, self.run_length, self.digest) for start in self.run_starts]


class Encoder(Protocol):
    def num_tokens(self, item: MediaItem) -> int:
        """The rows of the item's output. Raises `ValueError` for a shape that the tower cannot take."""

    def multiplications(self, item: MediaItem) -> int:
        """The work of encoding it, for the scheduler's budget."""

    def encode(self, item: MediaItem) -> "Tensor":
        """[tokens, hidden] float32 on the device, without waiting for it."""


def decode_media(messages: Iterable["media_pb2.MediaItem"]) -> tuple[MediaItem, ...]:
    """Raises `ValueError` for an item whose pixels do not have its shape."""
    items = []
    for number, message in enumerate(messages):
        shape, pixels = (message.num_frames, message.height, message.width, 3), np.frombuffer(message.pixels, np.uint8)
        if pixels.size != shape[0] * shape[1] * shape[2] * 3 or not pixels.size:
            raise ValueError(f"media[{number}] has {pixels.size} bytes of pixels for the shape {list(shape)}")
        items.append(MediaItem(message.digest, pixels.reshape(shape), tuple(message.run_starts), message.run_length))
    return tuple(items)
