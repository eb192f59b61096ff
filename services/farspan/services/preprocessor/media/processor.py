"""What a model family supplies to read media: how files are sized and cut, and the tokens around them."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from PIL import Image

from farspan.checkpoint.files import read_json
from farspan.common.errors import StartupError
from farspan.protos.v1.inference_pb2 import Detail
from farspan.services.preprocessor.media.limits import Kind

SizeRule = Literal["vendor", "area"]
"""The value of --media-size-rule."""


@dataclass(frozen=True, slots=True)
class MediaFile:
    """A part's content and settings: all that its pixels and markup depend on."""

    kind: Kind
    data: bytes  # empty if there are `frames`
    detail: Detail.ValueType
    fps: float | None
    max_long_side: int | None = None
    frames: Sequence[bytes] = ()  # the image files of a video that is sent as a list of them

    def digest(self) -> bytes:
        """A digest of every field."""
        digest = sha256(repr((self.kind, self.detail, self.fps, self.max_long_side, [*map(len, self.frames)])).encode())
        for data in (self.data, *self.frames):
            digest.update(data)
        return digest.digest()


@dataclass(frozen=True, slots=True)
class Item:
    """What the tower reads in one pass: a MediaItem that has no place in a prompt yet."""

    digest: bytes
    pixels: bytes  # empty if they are left to `ReadPixels`
    num_frames: int
    height: int
    width: int
    num_runs: int
    run_length: int

    @classmethod
    def of(cls, frames: Sequence[Image.Image], num_runs: int, run_length: int) -> Self:
        width, height = frames[0].size
        pixels = b"".join([frame.tobytes() for frame in frames])
        digest = sha256(struct.pack("<3I", len(frames), height, width))
        digest.update(pixels)
        return cls(digest.digest(), pixels, len(frames), height, width, num_runs, run_length)


@dataclass(frozen=True, slots=True)
class Expansion:
    markup: str  # what takes the place of the template's placeholder, with one placeholder for each run
    items: Sequence[Item]


@dataclass(frozen=True, slots=True)
class Cost:
    num_tokens: int  # placeholders only
    pixel_bytes: int  # once resized
    decoded_pixels: int


@dataclass(frozen=True, slots=True)
class Plan:
    """The cost of a file, known from its header, and the work that incurs it."""

    cost: Cost
    expand: Callable[[], Expansion]


class MediaProcessor(Protocol):
    @property
    def placeholders(self) -> Mapping[Kind, str]:
        """For each kind that the model reads, the token that the chat template writes and the tower's output fills."""

    @property
    def brackets(self) -> Sequence[str]:
        """The other tokens in the markup."""

    def plan(self, file: MediaFile) -> Plan:
        """Plans a file from its header, without decoding it. This and `Plan.expand` raise `BadMedia`."""


def read_settings(folder: Path, kind: Kind) -> dict[str, Any]:
    """A checkpoint's settings for its image or video processor, from either place in which they are saved."""
    own_file = "preprocessor_config.json" if kind == "image" else "video_preprocessor_config.json"
    nested = read_json(folder / "processor_config.json").get(f"{kind}_processor")
    return nested if isinstance(nested, dict) else read_json(folder / own_file)


def positive(settings: Any, path: str, default: float) -> Any:
    """The number at a dotted path in a checkpoint's settings."""
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    if settings is None:
        return default
    if not isinstance(settings, int | float) or settings <= 0:
        raise StartupError(f"the checkpoint's {path} must be a positive number, not {settings!r}")
    return type(default)(settings)
