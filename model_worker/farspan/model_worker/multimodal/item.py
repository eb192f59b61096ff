"""One pass of a vision tower, and what the engine asks of a tower."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from farspan.kv_store.block_hash import MediaSpan

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True, eq=False)
class RemotePixels:
    """Pixels that the gateway sends only when asked. The engine's thread asks, and the event loop fills in `array`."""

    shape: tuple[int, ...]
    send_request: Callable[[], object]
    array: NDArray[np.uint8] | None = None
    is_requested: bool = False

    def request(self) -> None:
        if not self.is_requested:
            self.is_requested = True
            self.send_request()

    def release(self) -> None:
        if self.array is not None:
            self.array, self.is_requested = None, False


@dataclass(frozen=True, slots=True, eq=False)
class MediaItem:
    """An image, a tile of one, or a segment of a video. The tower's output fills its runs of placeholders in order."""

    digest: bytes
    pixels: NDArray[np.uint8] | RemotePixels  # [frames, height, width, 3], perhaps read-only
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
