"""Samples frames from a video file, as a player would show them.

A first pass reads only the packets' times, which gives the true length whatever the header says, and fixes the sample
before anything is decoded. The second decodes from the key frame before each sampled frame, holding one at a time.
"""

import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation
from numpy.typing import NDArray
from PIL import Image

from farspan.services.preprocessor.media import limits
from farspan.services.preprocessor.media.containers import DECODER_OPTIONS, open_video
from farspan.services.preprocessor.media.images import flatten
from farspan.services.preprocessor.media.limits import BadMedia, check_picture_size
from farspan.services.preprocessor.time_slice import check_time

# By the signs of the display matrix's upper left 2x2.
_TRANSPOSES = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_EXACT_BICUBIC = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_UNTAGGED = 2  # AVCOL_SPC_UNSPECIFIED


@dataclass(frozen=True, slots=True)
class Sample:
    ticks: list[int]  # each sampled frame's presentation time, in the stream's unit
    seconds: list[float]  # the same, from the first frame
    needed: NDArray[np.bool_]  # for each packet, whether a sampled frame may depend on it
    decoded_pixels: int


class Video:
    def __init__(self, data: bytes) -> None:
        """Reads the file's structure and checks it against the limits."""
        self._data = data
        ticks, is_key, is_shown = array("q"), bytearray(), bytearray()
        with open_video(data) as (container, stream):
            width, height = stream.codec_context.width, stream.codec_context.height
            check_picture_size("video", width, height)
            if not (width and height and stream.time_base):
                raise BadMedia(f"is damaged, or has frames over {limits.LIMITS['video'].picture_pixels:,} pixels")
            self._tick_s = Fraction(stream.time_base)
            _check_length(float((stream.duration or 0) * self._tick_s), stream.frames)
            aspect = stream.sample_aspect_ratio or 1
            for packet in container.demux(stream):
                if packet.size:
                    if packet.pts is None:
                        raise BadMedia("is a damaged video: a frame has no time")
                    ticks.append(packet.pts)
                    is_key.append(packet.is_keyframe)
                    is_shown.append(not packet.is_discard)  # trimmed away by an edit list
                    _check_length(0, len(ticks))
        self._stored_pixels = width * height
        self.size = max(1, round(width * aspect)), height
        """Width and height as shown, but before any rotation."""
        check_picture_size("video", *self.size)
        self._ticks = np.frombuffer(ticks, np.int64)
        self._keys = np.flatnonzero(np.frombuffer(is_key, np.bool_))
        shown = np.frombuffer(is_shown, np.bool_)
        if len(self._keys):
            shown = shown & (self._ticks >= self._ticks[self._keys[0]])
        packets = np.flatnonzero(shown)
        self._shown_ticks, first = np.unique(self._ticks[packets], return_index=True)
        self._shown_packets = packets[first]
        if not len(packets):
            raise BadMedia("has no frames")
        self.duration_s = self._seconds(len(first) - 1)
        """From the first frame to the last."""
        _check_length(self.duration_s, 0)

    def sample(self, fps: float) -> Sample:
        """The first frame, each first one that is 1/fps later than the one before, and the last."""
        slack_s = 0.001 if self._tick_s == Fraction(1, 1000) else 0.0001  # WebM rounds times to milliseconds
        step = max(1, int(np.ceil((1 / fps - slack_s) / self._tick_s)))
        shown, picks = self._shown_ticks, [0]
        while picks[-1] < len(shown) - 1:
            due = min(int(shown[picks[-1]]) + step, int(shown[-1]))
            picks.append(int(np.searchsorted(shown, due)))
        needed = np.zeros(len(self._ticks), np.bool_)
        for packet in self._shown_packets[picks]:
            needed[self._key_before(packet) : packet + 1] = True
        seconds = [self._seconds(pick) for pick in picks]
        return Sample(shown[picks].tolist(), seconds, needed, int(needed.sum()) * self._stored_pixels)

    def frames(self, sample: Sample) -> Iterator[Image.Image]:
        """The sampled frames, upright and in RGB."""
        transpose = None
        for index, frame in enumerate(self._sampled(sample)):
            if index == 0:  # reading side data ties a frame into a cycle, which only the collector frees
                transpose = _transpose_for(frame)
            image = _to_image(frame, self.size)
            yield image if transpose is None else image.transpose(transpose)

    def _sampled(self, sample: Sample) -> Iterator[VideoFrame]:
        done = 0
        for frame in self._decode(sample.needed):
            if frame.pts == sample.ticks[done]:
                yield frame
                if (done := done + 1) == len(sample.ticks):
                    return
        # A packet gave no picture, as when it is hidden or its key frame is not whole. Take what is on screen then.
        showing = None
        for frame in self._decode(np.ones_like(sample.needed)):
            while frame.pts is not None and frame.pts > sample.ticks[done]:
                yield showing or frame
                if (done := done + 1) == len(sample.ticks):
                    return
            showing = frame
        if showing is None or done < len(sample.ticks) - 1:
            raise BadMedia(f"is a damaged video: nothing can be decoded from {sample.seconds[done]:.1f} s on")
        yield showing

    def _decode(self, needed: NDArray[np.bool_]) -> Iterator[VideoFrame]:
        remaining = limits.LIMITS["video"].decoded_pixels
        for frame in self._decode_packets(needed):
            if frame.is_corrupt:
                raise BadMedia("is a damaged video: a frame cannot be decoded whole")
            if (remaining := remaining - frame.width * frame.height) < 0:  # frames can be larger than the header says
                raise limits.MediaTooLarge(
                    f"is over the limit of {limits.LIMITS['video'].decoded_pixels:,} pixels to decode"
                )
            yield frame

    def _decode_packets(self, needed: NDArray[np.bool_]) -> Iterator[VideoFrame]:
        with open_video(self._data) as (container, stream):
            decoder = stream.codec_context
            decoder.options = dict(DECODER_OPTIONS)
            decoder.thread_count = 1  # the worker has the cores, and each thread would hold frames of its own
            is_running = False
            for is_needed, packet in zip(needed, (p for p in container.demux(stream) if p.size), strict=False):
                check_time()
                if is_needed:
                    yield from decoder.decode(packet)
                elif is_running:
                    yield from decoder.decode(None)
                    decoder.flush_buffers()
                is_running = is_needed
            if is_running:
                yield from decoder.decode(None)

    def _key_before(self, packet: int) -> int:
        """The key frame to decode a packet from. One shown before its key frame depends on the group before."""
        count = int(np.searchsorted(self._keys, packet, side="right"))
        if count and self._ticks[self._keys[count - 1]] > self._ticks[packet]:
            count -= 1
        return int(self._keys[count - 1]) if count else 0

    def _seconds(self, shown_index: int) -> float:
        return float((int(self._shown_ticks[shown_index]) - int(self._shown_ticks[0])) * self._tick_s)


def _check_length(seconds: float, num_frames: int) -> None:
    if seconds > limits.MAX_VIDEO_SECONDS:
        raise limits.MediaTooLarge(
            f"is {seconds:,.0f} s long, which is over the limit of {limits.MAX_VIDEO_SECONDS:,} s"
        )
    if num_frames > limits.MAX_VIDEO_FRAMES:
        raise limits.MediaTooLarge(f"is over the limit of {limits.MAX_VIDEO_FRAMES:,} frames")


def _transpose_for(frame: VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    largest = max(map(abs, (a, b, c, d))) or 1
    return _TRANSPOSES.get((round(a / largest), round(b / largest), round(c / largest), round(d / largest)))


def _to_image(frame: VideoFrame, size: tuple[int, int]) -> Image.Image:
    """A frame as an RGB image of `size`, which corrects non-square pixels and frames of another size."""
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    is_hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
    is_untagged_hd = frame.colorspace == _UNTAGGED and not frame.format.is_rgb and min(size) >= 720
    try:
        converted = frame.reformat(
            *size,
            "rgba" if has_alpha else "rgb24",
            src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,  # as players assume
            interpolation=_EXACT_BICUBIC,
            dst_color_trc=ColorTrc.BT709 if is_hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
            threads=1,
        )
    except av.FFmpegError as error:
        raise BadMedia(f"has frames that cannot be converted to RGB: {error.strerror}") from None
    return flatten(Image.fromarray(converted.to_ndarray()))
