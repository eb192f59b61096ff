"""MiniMax M3: a picture keeps its shape, with a token for each 28x28 pixels. Video is read in pairs of frames."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from PIL import Image

from farspan.checkpoint.files import read_json
from farspan.services.preprocessor.media import images
from farspan.services.preprocessor.media.frame_lists import FrameList
from farspan.services.preprocessor.media.limits import BadMedia, Kind, MediaTooLarge
from farspan.services.preprocessor.media.minimax_m3_sizes import M3Sizes, Size
from farspan.services.preprocessor.media.processor import (
    Cost,
    Expansion,
    Item,
    MediaFile,
    Plan,
    SizeRule,
    positive,
    read_settings,
)
from farspan.services.preprocessor.media.videos import Sample, Video

_IMAGE, _VIDEO = "]<]image[>[", "]<]video[>["
_START, _END = "]<]start of image[>[", "]<]end of image[>["


class MiniMaxM3Processor:
    placeholders: Mapping[Kind, str] = {"image": _IMAGE, "video": _VIDEO}
    brackets: Sequence[str] = (_START, _END)

    def __init__(self, folder: Path, size_rule: SizeRule) -> None:
        vision = read_json(folder / "config.json").get("vision_config")

        def merged(name: str) -> int:
            return int(positive(vision, f"img_token_compression_config.{name}", positive(vision, name, 2)))

        self._unit: int = positive(vision, "patch_size", 14) * merged("spatial_merge_size")
        self._run_frames = merged("temporal_patch_size")
        segment_runs: int = positive(vision, "vision_segment_max_frames", 4)
        self._item_frames = segment_runs * self._run_frames
        self._sizes = M3Sizes(folder, size_rule, self._unit, segment_runs)
        video = read_settings(folder, "video")
        self._max_frames: int = max(3, positive(video, "max_frames", 768))
        self._fps: float = positive(video, "fps", 1.0)

    def plan(self, file: MediaFile) -> Plan:
        if file.kind == "image":
            return self._plan_image(file)
        return self._plan_frame_list(file) if file.frames else self._plan_video_file(file)

    def _plan_image(self, file: MediaFile) -> Plan:
        fit = partial(self._sizes.fit, file=file)
        header = images.read_header(file.data)
        area = math.prod(fit(header.size))
        num_tokens = area // self._unit**2

        def expand() -> Expansion:
            image = images.decode(file.data)
            image = image.resize(fit(image.size), Image.Resampling.BICUBIC)
            return Expansion(_START + _IMAGE + _END, [Item.of([image], 1, num_tokens)])

        return Plan(Cost(num_tokens, 3 * area, header.decoded_pixels), expand)

    def _plan_video_file(self, file: MediaFile) -> Plan:
        video = Video(file.data)
        sample = self._sample(video, file.fps)
        return self._plan_video(file, video.size, sample.seconds, sample.decoded_pixels, partial(video.frames, sample))

    def _plan_frame_list(self, file: MediaFile) -> Plan:
        """The client has sampled the frames, so all are shown, and `fps` gives their times."""
        if (count := len(file.frames)) > self._max_frames:
            raise MediaTooLarge(f"has {count:,} frames, which is over the limit of {self._max_frames}")
        video = FrameList(file.frames)
        seconds = [index / (file.fps or self._fps) for index in range(count)]
        return self._plan_video(file, video.size, seconds, video.decoded_pixels, video.frames)

    def _plan_video(
        self,
        file: MediaFile,
        size: Size,
        seconds: Sequence[float],
        decoded_pixels: int,
        frames: Callable[[], Iterator[Image.Image]],
    ) -> Plan:
        num_runs = math.ceil(len(seconds) / self._run_frames)
        num_frames = num_runs * self._run_frames
        fit = partial(self._sizes.fit, file=file, num_frames=num_frames)
        area = math.prod(fit(size))
        run_length = area // self._unit**2

        def expand() -> Expansion:
            resized = (frame.resize(fit(frame.size), Image.Resampling.BICUBIC) for frame in frames())
            times = seconds[:: self._run_frames]
            markup = "".join(f"]<]{time:.1f} seconds[>[{_START}{_VIDEO}{_END}" for time in times)
            return Expansion(markup, list(self._segments(resized, run_length)))

        return Plan(Cost(num_runs * run_length, 3 * num_frames * area, decoded_pixels), expand)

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
