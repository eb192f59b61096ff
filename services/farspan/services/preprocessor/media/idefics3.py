"""SmolVLM and other Idefics3 models: an image becomes a grid of square tiles, then one view of the whole."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from farspan.checkpoint.files import read_json
from farspan.protos.v1.inference_pb2 import DETAIL_LOW
from farspan.services.preprocessor.media import images
from farspan.services.preprocessor.media.limits import Kind
from farspan.services.preprocessor.media.processor import (
    Cost,
    Expansion,
    Item,
    MediaFile,
    Plan,
    positive,
    read_settings,
)

_IMAGE, _FENCE, _GLOBAL = "<image>", "<fake_token_around_image>", "<global-img>"
_MAX_SIDE = 4096


class Idefics3Processor:
    placeholders: Mapping[Kind, str] = {"image": _IMAGE}
    brackets: Sequence[str] = (_FENCE,)  # the tiles' labels are plain text to some of these tokenizers

    def __init__(self, folder: Path) -> None:
        config, settings = read_json(folder / "config.json"), read_settings(folder, "image")
        self._tile: int = positive(config, "vision_config.image_size", 224)
        pixels_per_token = positive(config, "vision_config.patch_size", 32) * positive(config, "scale_factor", 2)
        self._tile_tokens: int = (self._tile // pixels_per_token) ** 2
        self._long_side: int = min(positive(settings, "size.longest_edge", 4 * self._tile), _MAX_SIDE)
        self._splits = settings.get("do_image_splitting") is not False

    def plan(self, file: MediaFile) -> Plan:
        header = images.read_header(file.data)
        splits = self._splits and (file.detail != DETAIL_LOW or file.max_long_side is not None)
        long_side = min(self._long_side, file.max_long_side or self._long_side)
        num_tiles = math.prod(self._grid(*_fitted(long_side, *header.size))) if splits else 1
        num_views = num_tiles + (num_tiles > 1)
        cost = Cost(num_views * self._tile_tokens, num_views * 3 * self._tile**2, header.decoded_pixels)

        def expand() -> Expansion:
            return self._expand(images.decode(file.data), long_side, splits)

        return Plan(cost, expand)

    def _expand(self, image: Image.Image, long_side: int, splits: bool) -> Expansion:
        # Each resize starts from the one before, as it did in training.
        image = image.resize(_fitted(long_side, *image.size), Image.Resampling.LANCZOS)
        columns, rows = self._grid(*image.size) if splits else (1, 1)
        side, markup, views = self._tile, "", []
        if rows * columns > 1:
            image = image.resize((columns * side, rows * side), Image.Resampling.LANCZOS)
            for row in range(rows):
                for column in range(columns):
                    views.append(image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
                    markup += f"{_FENCE}<row_{row + 1}_col_{column + 1}>{_IMAGE}"
                markup += "\n"
            markup += "\n"
        views.append(image.resize((side, side), Image.Resampling.LANCZOS))
        items = [Item.of([view], 1, self._tile_tokens) for view in views]
        return Expansion(f"{markup}{_FENCE}{_GLOBAL}{_IMAGE}{_FENCE}", items)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows."""
        long = math.ceil(max(width, height) / self._tile)
        short = max(1, math.ceil(_short_side(long * self._tile, width, height) / self._tile))
        return (long, short) if width >= height else (short, long)


def _fitted(long_side: int, width: int, height: int) -> tuple[int, int]:
    """The resized size: the long side is fixed, whether that shrinks or enlarges, and the short one is even."""
    short = _short_side(long_side, width, height)
    short = max(1, short + short % 2)
    return (long_side, short) if width >= height else (short, long_side)


def _short_side(long_side: int, width: int, height: int) -> int:
    """The short side at the same aspect ratio, in floating point, whose rounding can decide the number of tiles."""
    return int(long_side / (width / height) if width >= height else long_side * (width / height))
