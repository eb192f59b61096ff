"""The size at which MiniMax M3 sees an image or a frame.

The vendor rule is that of MiniMax's API, and bounds the long side. The area rule is that of the checkpoint's processor
in transformers, and bounds the pixels.
"""

import math
from pathlib import Path

from farspan.protos.v1.inference_pb2 import DETAIL_HIGH, DETAIL_LOW, DETAIL_UNSPECIFIED
from farspan.services.preprocessor.media.limits import BadMedia, MediaTooLarge
from farspan.services.preprocessor.media.processor import MediaFile, SizeRule, positive, read_settings

Size = tuple[int, int]  # width, height

_MAX_ASPECT = 200
_MIN_SHORT_SIDE = 112
_LONG_SIDES = {
    "image": {DETAIL_LOW: 672, DETAIL_UNSPECIFIED: 2016, DETAIL_HIGH: 3584},
    "video": {DETAIL_LOW: 504, DETAIL_UNSPECIFIED: 672, DETAIL_HIGH: 2016},
}
_AREA_RULE_LOW_SIDE, _AREA_RULE_HIGH_SIDE = 504, 2016
_MAX_IMAGE_PIXELS, _MAX_VIDEO_PIXELS = 12_845_056, 301_056_000
_MAX_FRAME_PIXELS = 2016**2  # a worker keeps room for one segment of these


class M3Sizes:
    def __init__(self, folder: Path, rule: SizeRule, unit: int, segment_runs: int) -> None:
        """`unit` is a token's side in pixels, and `segment_runs` the pairs of frames in a pass of the tower."""
        self._rule, self._unit = rule, unit
        self._max_image_pixels = min(_MAX_IMAGE_PIXELS, segment_runs * _MAX_FRAME_PIXELS)
        image, video = read_settings(folder, "image"), read_settings(folder, "video")
        self._image_areas: tuple[int, int] = (
            positive(image, "min_pixels", positive(image, "size.shortest_edge", 3136)),
            positive(image, "max_pixels", positive(image, "size.longest_edge", 451_584)),
        )
        self._frame_areas: tuple[int, int] = positive(video, "min_pixels", 3136), positive(video, "max_pixels", 602_112)
        self._video_area: int = positive(video, "total_pixels", 45_158_400)

    def fit(self, size: Size, file: MediaFile, num_frames: int = 1) -> Size:
        """The size that the tower sees. Swapping the sides given swaps the sides returned."""
        if max(size) > _MAX_ASPECT * min(size):
            raise BadMedia(f"is {size[0]}x{size[1]}, and one side may be at most {_MAX_ASPECT} times the other")
        if file.max_long_side is not None:
            return self._by_long_side(size, file.max_long_side, file, num_frames)
        if self._rule == "vendor":
            return self._by_long_side(size, _LONG_SIDES[file.kind][file.detail], file, num_frames)
        if file.detail == DETAIL_HIGH:
            return self._by_long_side(size, _AREA_RULE_HIGH_SIDE, file, num_frames)
        return self._by_area(size, file, num_frames)

    def _by_long_side(self, size: Size, long_side: int, file: MediaFile, num_frames: int) -> Size:
        scale = long_side / max(size) if max(size) > long_side else max(1, _MIN_SHORT_SIDE / min(size))
        width, height = self._rounded(size[0] * scale, size[1] * scale)
        is_image = file.kind == "image"
        most = self._max_image_pixels if is_image else min(_MAX_FRAME_PIXELS, _MAX_VIDEO_PIXELS // num_frames)
        if width * height <= most:
            return width, height
        if file.max_long_side is None:
            return self._shrunk(*size, most)
        scope = "an image" if is_image else f"each of {num_frames} frames"
        raise MediaTooLarge(
            f"would be {width}x{height}, which is over the limit of {most:,} pixels for {scope}; "
            "lower max_long_side_pixel"
        )

    def _by_area(self, size: Size, file: MediaFile, num_frames: int) -> Size:
        least, most = self._image_areas if file.kind == "image" else self._frame_areas
        if file.kind == "video":
            most = max(least, min(most, self._video_area // num_frames))
        scale = min(1, _AREA_RULE_LOW_SIDE / max(size)) if file.detail == DETAIL_LOW else 1
        width, height, unit = size[0] * scale, size[1] * scale, self._unit
        area = round(width / unit) * round(height / unit) * unit**2
        if area > most:
            return self._shrunk(width, height, most)
        if area < least:
            grow = math.sqrt(least / (width * height))
            return math.ceil(width * grow / unit) * unit, math.ceil(height * grow / unit) * unit
        return self._rounded(width, height)

    def _shrunk(self, width: float, height: float, most: int) -> Size:
        shrink, unit = math.sqrt(width * height / most), self._unit
        return max(1, int(width / shrink / unit)) * unit, max(1, int(height / shrink / unit)) * unit

    def _rounded(self, width: float, height: float) -> Size:
        return max(1, round(width / self._unit)) * self._unit, max(1, round(height / self._unit)) * self._unit
