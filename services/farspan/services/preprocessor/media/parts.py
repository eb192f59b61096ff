"""Finds the image and video parts of a conversation, and the bytes of their files."""

import binascii
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import unquote

from farspan.protos.v1.inference_pb2 import Conversation, Detail, Image, Video
from farspan.rpc.errors import invalid, too_large
from farspan.services.preprocessor.media.images import image_format
from farspan.services.preprocessor.media.limits import (
    LIMITS,
    MAX_FPS,
    MAX_LISTED_FRAMES,
    MIN_FPS,
    MIN_LONG_SIDE,
    BadMedia,
    Kind,
    MediaTooLarge,
    check_file_bytes,
    in_frame,
)
from farspan.services.preprocessor.media.processor import MediaFile

_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True, slots=True)
class MediaPart:
    message_index: int
    part_index: int
    kind: Kind
    source: Image | Video  # within the conversation

    @property
    def param(self) -> str:
        """Its name in errors."""
        return part_name(self.message_index, self.part_index)

    @property
    def fps(self) -> float | None:
        return self.source.fps if isinstance(self.source, Video) and self.source.HasField("fps") else None

    @property
    def max_long_side(self) -> int | None:
        return self.source.max_long_side_pixel if self.source.HasField("max_long_side_pixel") else None

    def read(self) -> MediaFile:
        """The file, if it came in the request or has been fetched."""
        files = _decode_data_url(self.source.url, self.kind) if self.source.HasField("url") else [self.source.data]
        if not any(files):
            raise BadMedia("is an empty file")
        check_file_bytes(self.kind, sum(map(len, files)))
        is_frame_list = self.kind == "video" and (len(files) > 1 or image_format(files[0]) == "JPEG")
        data, frames = (b"", files) if is_frame_list else (files[0], [])
        return MediaFile(self.kind, data, self.source.detail, self.fps, self.max_long_side, frames)

    @contextmanager
    def as_request_error(self) -> Iterator[None]:
        """Turns BadMedia into the request's error."""
        try:
            yield
        except BadMedia as problem:
            raise (too_large if isinstance(problem, MediaTooLarge) else invalid)(self.param, str(problem)) from None


def part_name(message_index: int, part_index: int) -> str:
    return f"messages[{message_index}].content[{part_index}]"


def find_media(conversation: Conversation) -> list[MediaPart]:
    """The parts in order, with everything checked but their files."""
    found = []
    counts: Counter[Kind] = Counter()
    for message_index, message in enumerate(conversation.messages):
        for part_index, content in enumerate(message.parts):
            kind = content.WhichOneof("kind")
            if kind != "image" and kind != "video":
                continue
            part = MediaPart(message_index, part_index, kind, getattr(content, kind))
            counts[kind] += 1
            if counts[kind] > LIMITS[kind].count:
                raise too_large(part.param, f"is over the limit of {LIMITS[kind].count} {kind}s in a request")
            if message.role == "assistant":
                raise invalid(part.param, "must be text in an assistant message")
            if part.source.detail not in Detail.values():
                raise invalid(part.param, f"has an unknown detail, {part.source.detail}")
            if part.fps is not None and not MIN_FPS <= part.fps <= MAX_FPS:
                raise invalid(part.param, f"must have an fps from {MIN_FPS:g} to {MAX_FPS:g}, not {part.fps:g}")
            if (side := part.max_long_side) is not None and side < MIN_LONG_SIDE:
                raise invalid(part.param, f"must have a max_long_side_pixel of at least {MIN_LONG_SIDE}, not {side}")
            found.append(part)
    return found


def is_data_url(url: str) -> bool:
    return url[:64].lstrip().lower().startswith("data:")


def _decode_data_url(url: str, kind: Kind) -> list[bytes]:
    """The file in a base64 data URL, or a video's frames. The media type is ignored, as clients often get it wrong."""
    header, comma, payload = url.partition(",")
    if not (is_data_url(url) and comma and header.rstrip().lower().endswith("base64")):
        raise BadMedia("must have a URL of the form data:TYPE;base64,DATA")
    # Line breaks, percent escapes, the URL-safe alphabet and missing padding all occur.
    text = (unquote(payload) if "%" in payload else payload).encode().translate(_STANDARD_ALPHABET, b" \t\r\n")
    if kind == "image" or b"," not in text:
        return [_decode_base64(text, "has a data URL that is not valid base64")]
    if text.count(b",") >= MAX_LISTED_FRAMES:
        raise MediaTooLarge(f"is over the limit of {MAX_LISTED_FRAMES:,} frames in a data URL")
    frames = []
    for index, piece in enumerate(text.rstrip(b",").split(b",")):
        with in_frame(index):
            frames.append(_decode_base64(piece, "is not valid base64"))
    return frames


def _decode_base64(text: bytes, problem: str) -> bytes:
    text = text.rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise BadMedia(problem) from None
