"""Prompts with random pictures, as the engine takes them and as transformers does."""

from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np
import torch

from farspan.model_worker.multimodal.item import MediaItem
from tests.support.engines import random_tokens, seeded

IMAGE_TOKEN, VIDEO_TOKEN = 513, 514
SEGMENT_FRAMES = 8


@dataclass(frozen=True)
class Picture:
    """An image if it has one frame, and otherwise a video. `token_side` is in pixels."""

    height: int
    width: int
    frames: int = 1
    seed: int = 0
    token_side: int = 28

    @property
    def pixels(self):
        pixels = np.random.default_rng(self.seed).integers(256, size=(self.frames, self.height, self.width, 3))
        return np.frombuffer(pixels.astype(np.uint8).tobytes(), np.uint8).reshape(pixels.shape)  # read-only

    @property
    def run_length(self):
        return self.height * self.width // self.token_side**2


def tile(seed):
    return Picture(128, 128, seed=seed, token_side=64)


def media_request(number, parts, **sampling):
    """`parts` are pictures, and numbers of text tokens. Two text tokens stand before each run of placeholders."""
    token_ids, items = [], []
    for part in parts:
        if isinstance(part, int):
            token_ids += random_tokens(part, len(token_ids))
            continue
        for first in range(0, part.frames, SEGMENT_FRAMES):
            pixels, starts = part.pixels[first : first + SEGMENT_FRAMES], []
            for _ in range(0, len(pixels), 2):
                starts.append(len(token_ids) + 2)
                token_ids += [7, 8] + [IMAGE_TOKEN if part.frames == 1 else VIDEO_TOKEN] * part.run_length
            digest = sha256(pixels.tobytes() + repr(pixels.shape).encode()).digest()
            items.append(MediaItem(digest, pixels, tuple(starts), part.run_length))
    return replace(seeded(number, token_ids, **sampling), media=tuple(items))


def normalized(picture, settings):
    """[frames, colour, height, width]"""
    values = (torch.tensor(picture.pixels) / 255 - torch.tensor(settings["image_mean"])) / torch.tensor(
        settings["image_std"]
    )
    return values.permute(0, 3, 1, 2)


def idefics3_inputs(pictures, settings):
    return {"pixel_values": torch.cat([normalized(picture, settings) for picture in pictures])[None]}


def m3_inputs(pictures, settings):
    """Each patch is cut out by itself, so that no reshaping is shared with the code under test."""
    inputs = {}
    for picture in pictures:
        frames, rows, columns = normalized(picture, settings), picture.height // 14, picture.width // 14
        pairs = [frames[[first, min(first + 1, len(frames) - 1)]] for first in range(0, len(frames), 2)]
        patches = [
            pair[:, :, 14 * y : 14 * y + 14, 14 * x : 14 * x + 14].transpose(0, 1).flatten()
            for pair in pairs
            for top in range(0, rows, 2)
            for left in range(0, columns, 2)
            for y in (top, top + 1)
            for x in (left, left + 1)
        ]
        grids = [torch.tensor([min(4, len(pairs) - first), rows, columns]) for first in range(0, len(pairs), 4)]
        names = ("pixel_values", "image_grid_thw") if picture.frames == 1 else ("pixel_values_videos", "video_grid_thw")
        for name, values in zip(names, (patches, grids), strict=True):
            inputs.setdefault(name, []).extend(values)
    return {name: torch.stack(values) for name, values in inputs.items()}
