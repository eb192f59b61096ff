"""Pixels into patches, and where each patch lies.

Patches are ordered by time, then token row, token column, and row-major within the token, so that a token's patches
are neighbours and merging them moves nothing.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farspan.kernels.specs import cdiv
from farspan.model_worker.layers.rotary import cos_sin_of, powers
from farspan.model_worker.multimodal.vision.spec import TowerSpec


class Grid(NamedTuple):
    """An item's size in patches."""

    times: int
    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.times * self.rows * self.columns


def patch_grid(spec: TowerSpec, shape: tuple[int, ...]) -> Grid:
    """Raises ValueError for pixels of a shape that the tower cannot take."""
    if len(shape) != 4 or shape[3] != 3:
        raise ValueError(f"pixels must be [frames, height, width, 3], not {list(shape)}")
    frames, height, width, _ = shape
    if not 1 <= frames <= spec.max_frames:
        allowed = f"1 to {spec.max_frames} frames" if spec.max_frames > 1 else "one frame"
        raise ValueError(f"the vision tower takes {allowed} at a time, not {frames}")
    unit = spec.patch_size * spec.merge_size
    if spec.tile_size is not None:
        if not height == width == spec.tile_size:
            raise ValueError(f"the vision tower takes tiles of {spec.tile_size} pixels a side, not {width} x {height}")
    elif height % unit or width % unit or not height * width:
        raise ValueError(f"the vision tower takes sides that are multiples of {unit} pixels, not {width} x {height}")
    grid = Grid(cdiv(frames, spec.patch_frames or 1), height // spec.patch_size, width // spec.patch_size)
    if grid.patches > spec.max_patches:
        raise ValueError(f"the vision tower takes up to {spec.max_patches:,} patches at a time, not {grid.patches:,}")
    return grid


def cut_patches(spec: TowerSpec, pixels: NDArray[np.uint8], grid: Grid, device: torch.device) -> Tensor:
    """Bytes [patches, (frame, y, x, colour)] on `device`. The last frame is repeated to fill the last patches."""
    depth, size, merge = spec.patch_frames or 1, spec.patch_size, spec.merge_size
    rows, columns = grid.rows // merge, grid.columns // merge
    patches = torch.empty(grid.patches, spec.patch_values, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = patches.numpy().reshape(grid.times, rows, columns, merge, merge, depth, size, 3 * size)
    for index in range(grid.times * depth):
        frame = pixels[min(index, len(pixels) - 1), : grid.rows * size, : grid.columns * size]
        blocks = frame.reshape(rows, merge, size, columns, merge, 3 * size)
        target[index // depth, :, :, :, :, index % depth] = blocks.transpose(0, 3, 1, 4, 2, 5)
    return patches.to(device, non_blocking=True)


def patch_places(grid: Grid, merge_size: int, device: torch.device) -> Tensor:
    """[patches, 3]: each one's time, row and column."""
    places = torch.stack(torch.meshgrid([torch.arange(size, device=device) for size in grid], indexing="ij"), dim=-1)
    blocks = places.view(grid.times, -1, merge_size, grid.columns // merge_size, merge_size, 3)
    return blocks.transpose(2, 3).reshape(-1, 3)


def axial_cos_sin(places: Tensor, head_dim: int, theta: float) -> Tensor:
    """Time, row and column each turn a third of a head's pairs of channels."""
    pairs = head_dim // 6
    frequencies = powers(theta, torch.arange(pairs, device=places.device) / -pairs)
    return cos_sin_of((places[:, :, None] * frequencies).flatten(1))
