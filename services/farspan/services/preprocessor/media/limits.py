"""What a request's media may cost. Every limit is checked before the first file is decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

Kind = Literal["image", "video"]


@dataclass(frozen=True, slots=True)
class Limits:
    count: int  # in a request
    file_bytes: int
    picture_pixels: int  # in an image or a frame, as it is stored
    decoded_pixels: int  # in a request; a small file can hold a great many


LIMITS: dict[Kind, Limits] = {
    "image": Limits(count=500, file_bytes=32 << 20, picture_pixels=1 << 26, decoded_pixels=1 << 32),
    "video": Limits(count=20, file_bytes=192 << 20, picture_pixels=8192 * 4320, decoded_pixels=1 << 37),
}
MAX_VIDEO_SECONDS = 2 * 3600
MAX_VIDEO_FRAMES = 1 << 20  # stored, not sampled
MAX_LISTED_FRAMES = 4096  # in a data URL; a model may take fewer
MIN_FPS, MAX_FPS = 0.2, 5.0
MIN_LONG_SIDE = 28
MAX_REQUEST_PIXEL_BYTES = 1 << 30
MAX_DOWNLOAD_BYTES = 256 << 20  # in a request


class BadMedia(Exception):
    """The error for a file that cannot be used, worded to follow the part's name."""


class MediaTooLarge(BadMedia):
    """The error for a file that is past a limit."""


@contextmanager
def in_frame(index: int) -> Iterator[None]:
    """Makes a `BadMedia` name the frame that it is about."""
    try:
        yield
    except BadMedia as problem:
        raise type(problem)(f"has a frame, number {index + 1}, that {problem}") from None


def check_file_bytes(kind: Kind, num_bytes: int) -> None:
    if num_bytes > (limit := LIMITS[kind].file_bytes):
        raise MediaTooLarge(f"is over the limit of {limit >> 20} MiB for one {kind}")


def check_picture_size(kind: Kind, width: int, height: int) -> None:
    if width * height > (limit := LIMITS[kind].picture_pixels):
        raise MediaTooLarge(f"is {width}x{height}, which is over the limit of {limit:,} pixels")
