"""Opens a video file so that FFmpeg reads those bytes and nothing else."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from farspan.services.preprocessor.media.limits import LIMITS, BadMedia

# The demuxer is named, never probed for: playlists and scripts, which name other files, are demuxers too.
_DEMUXERS = {
    "mov": re.compile(rb".{4}(ftyp(?!hei[cxms]|mif1|avif)|moov|mdat|wide|free|skip)", re.DOTALL),
    "matroska": re.compile(rb"\x1a\x45\xdf\xa3"),
    "gif": re.compile(rb"GIF8[79]a"),
}
_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg4", "h263", "mjpeg", "prores", "png", "qtrle", "gif")
DECODER_OPTIONS = {
    # With room for padding. It also holds for a stream whose frames are larger than its header says.
    "max_pixels": str(LIMITS["video"].picture_pixels * 65 // 64),
    "codec_whitelist": ",".join(_CODECS),
}
_OPTIONS = DECODER_OPTIONS | {"protocol_whitelist": "none", "enable_drefs": "0"}
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def container_format(data: bytes) -> str | None:
    return next((name for name, signature in _DEMUXERS.items() if signature.match(data)), None)


@contextmanager
def open_video(data: bytes) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The container and its picture stream. Inside the block, FFmpeg's errors become BadMedia."""
    demuxer = container_format(data)
    if demuxer is None:
        raise BadMedia("is not an MP4, MOV, WebM, Matroska or GIF video")
    if _declared_bytes(demuxer, data) > len(data):
        raise BadMedia("is a damaged video: the file is cut off")
    try:
        with av.open(io.BytesIO(data), "r", demuxer, dict(_OPTIONS), metadata_errors="ignore") as container:
            yield container, _picture_stream(container)
    except av.FFmpegError as error:
        raise BadMedia(f"is a damaged video: {error.strerror}") from None
    except (OSError, ValueError, OverflowError) as error:  # from the file object, when an offset is absurd
        raise BadMedia(f"is a damaged video: {error}") from None


def _picture_stream(container: InputContainer) -> VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise BadMedia("has no video track")
    stream = next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])
    codec = stream.codec_context.name if stream.codec_context else "an unknown format"
    if codec not in _CODECS:
        raise BadMedia(f"is encoded in {codec}; use H.264, H.265, VP8, VP9 or AV1")
    return stream


def _declared_bytes(demuxer: str, data: bytes) -> int:
    """The least length that the file's outer structure promises. FFmpeg reads half a file without complaint."""
    if demuxer == "mov":
        return _end_of_boxes(data)
    start = data.find(_MATROSKA_SEGMENT, 0, 256) + len(_MATROSKA_SEGMENT)
    if demuxer != "matroska" or not len(_MATROSKA_SEGMENT) < start < len(data):
        return 0
    width = 9 - data[start].bit_length()
    unknown = (1 << 7 * width) - 1  # what a recorder writes when it cannot go back
    size = int.from_bytes(data[start : start + width]) & unknown
    return 0 if size == unknown else start + width + size


def _end_of_boxes(data: bytes) -> int:
    start = 0
    for _ in range(1 << 16):
        if start + 16 > len(data):
            break
        size, name, long_size = struct.unpack_from(">I4sQ", data, start)
        size = long_size if size == 1 else size
        if size < 8:
            break
        start += size
        if start > len(data) and name in (b"mdat", b"moov", b"moof"):  # some cameras add a trailer that is no box
            return int(start)
    return 0
