"""MiniMax M3: a picture keeps its shape, with a token for each 28x28 pixels. Video is read in pairs of frames."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from PIL import Image

from farspan.checkpoint.files import read_json
from farspan.protos.v1.inference_pb2 import DETAIL_HIGH, DETAIL_LOW, Detail
from farspan.services.preprocessor.media import images
from farspan.services.preprocessor.media.limits import BadMedia, Kind
from farspan.services.preprocessor.media.processor import (
    CancelCheck,
    Cost,
    Expansion,
    Item,
    MediaFile,
    Plan,
    positive,
    read_settings,
)
from farspan.services.preprocessor.media.videos import Sample, Video

_IMAGE, _VIDEO = "]<]image[>[", "]<]video[>["
_START, _END = "]<]start of image[>[", "]<]end of image[>["
_MAX_ASPECT = 200
# The sides that MiniMax's own API uses.
_LOW_LONG_SIDE, _HIGH_LONG_SIDE, _HIGH_SHORT_SIDE = 504, 2016, 112

Size = tuple[int, int]  # width, height
Areas = tuple[int, int]  # the least and the most pixels


class MiniMaxM3Processor:
    placeholders: Mapping[Kind, str] = {"image": _IMAGE, "video": _VIDEO}
    brackets: Sequence[str] = (_START, _END)

    def __init__(self, folder: Path) -> None:
        vision = read_json(folder / "config.json").get("vision_config")

        def merged(name: str) -> int:
            return int(positive(vision, f"img_token_compression_config.{name}", positive(vision, name, 2)))

        self._unit: int = positive(vision, "patch_size", 14) * merged("spatial_merge_size")
        self._run_frames = merged("temporal_patch_size")
        self._item_frames: int = positive(vision, "vision_segment_max_frames", 4) * self._run_frames
        image, video = read_settings(folder, "image"), read_settings(folder, "video")
        self._image_areas: Areas = (
            positive(image, "min_pixels", positive(image, "size.shortest_edge", 3136)),
            positive(image, "max_pixels", positive(image, "size.longest_edge", 451_584)),
        )
        self._frame_areas: Areas = positive(video, "min_pixels", 3136), positive(video, "max_pixels", 602_112)
        self._video_pixels: int = positive(video, "total_pixels", 45_158_400)
        self._max_frames: int = max(3, positive(video, "max_frames", 768))
        self._fps: float = positive(video, "fps", 1.0)

    def plan(self, file: MediaFile) -> Plan:
        return self._plan_image(file) if file.kind == "image" else self._plan_video(file)

    def _plan_image(self, file: MediaFile) -> Plan:
        fit = partial(self._fit, detail=file.detail, areas=self._image_areas)
        stored = images.read_size(file.data)
        area = math.prod(fit(stored))
        num_tokens = area // self._unit**2

        def expand(check_cancelled: CancelCheck) -> Expansion:
            image = images.decode(file.data)
            image = image.resize(fit(image.size), Image.Resampling.BICUBIC)
            return Expansion(_START + _IMAGE + _END, [Item.of([image], 1, num_tokens)])

        return Plan(Cost(num_tokens, 3 * area, math.prod(stored)), expand)

    def _plan_video(self, file: MediaFile) -> Plan:
        video = Video(file.data)
        sample = self._sample(video, file.fps)
        num_runs = math.ceil(len(sample.seconds) / self._run_frames)
        num_frames = num_runs * self._run_frames
        least, most = self._frame_areas
        areas = least, max(least, min(most, self._video_pixels // num_frames))
        fit = partial(self._fit, detail=file.detail, areas=areas)
        area = math.prod(fit(video.size))
        run_length = area // self._unit**2

        def expand(check_cancelled: CancelCheck) -> Expansion:
            frames = video.frames(sample, check_cancelled)
            resized = (frame.resize(fit(frame.size), Image.Resampling.BICUBIC) for frame in frames)
            times = sample.seconds[:: self._run_frames]
            markup = "".join(f"]<]{seconds:.1f} seconds[>[{_START}{_VIDEO}{_END}" for seconds in times)
            return Expansion(markup, list(self._segments(resized, run_length)))

        return Plan(Cost(num_runs * run_length, 3 * num_frames * area, sample.decoded_pixels), expand)

    def _sample(self, video: Video, fps: float | None) -> Sample:
        sample = video.sample(fps or self._fps)
        if len(sample.seconds) <= self._max_frames:
            return sample
        fitting_fps = (self._max_frames - 2) / (video.duration_s + 1)
        if fps:
            raise BadMedia(
                f"has {len(sample.seconds):,} frames at {fps:g} fps, and the model takes {self._max_frames}; "
                "lower fps, or leave it out"
            )
        return video.sample(fitting_fps)

    def _segments(self, frames: Iterator[Image.Image], run_length: int) -> Iterator[Item]:
        while segment := list(islice(frames, self._item_frames)):
            segment += segment[-1:] * (-len(segment) % self._run_frames)
            yield Item.of(segment, len(segment) // self._run_frames, run_length)

    def _fit(self, size: Size, detail: Detail.ValueType, areas: Areas) -> Size:
        """The size that the tower sees. Swapping the sides given swaps the sides returned."""
        long, short = max(size), min(size)
        if long > _MAX_ASPECT * short:
            raise BadMedia(f"is {size[0]}x{size[1]}, and one side may be at most {_MAX_ASPECT} times the other")
        if detail == DETAIL_HIGH:
            scale = _HIGH_LONG_SIDE / long if long > _HIGH_LONG_SIDE else max(1, _HIGH_SHORT_SIDE / short)
            return self._snapped(size[0] * scale), self._snapped(size[1] * scale)
        scale = min(1, _LOW_LONG_SIDE / long) if detail == DETAIL_LOW else 1
        return self._within(size[0] * scale, size[1] * scale, *areas)

    def _within(self, width: float, height: float, least: int, most: int) -> Size:
        unit = self._unit
        area = round(width / unit) * round(height / unit) * unit**2
        if area > most:
            shrink = math.sqrt(width * height / most)
            return max(1, int(width / shrink / unit)) * unit, max(1, int(height / shrink / unit)) * unit
        if area < least:
            grow = math.sqrt(least / (width * height))
            return math.ceil(width * grow / unit) * unit, math.ceil(height * grow / unit) * unit
        return self._snapped(width), self._snapped(height)

    def _snapped(self, side: float) -> int:
        return max(1, round(side / self._unit)) * self._unit
