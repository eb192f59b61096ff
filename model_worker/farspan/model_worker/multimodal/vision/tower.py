"""The pre-norm encoder that every tower runs on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.kernels.interface.vision import Affine, LayerNorm, VisionOps
from farspan.model_worker.multimodal.item import MediaItem, RemotePixels
from farspan.model_worker.multimodal.vision.patches import axial_cos_sin, cut_patches, patch_grid, patch_places
from farspan.model_worker.multimodal.vision.spec import ROUND_PATCHES, TowerSpec

_WARM_UP_TOKENS_A_SIDE = 8


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: LayerNorm
    projection: Affine  # q, k and v
    output: Affine
    mlp_norm: LayerNorm
    up: Affine
    down: Affine


@dataclass(frozen=True, slots=True)
class Tower:
    """A vision tower. Items never share a pass, so an item's output depends on its pixels alone."""

    backend: Ops
    ops: VisionOps
    spec: TowerSpec
    embedding: Affine  # takes raw bytes: normalization is folded into it
    positions: Tensor | None  # [patches, hidden] float32
    first_norm: LayerNorm | None
    blocks: tuple[Block, ...]
    last_norm: LayerNorm | None
    projector: tuple[Affine, ...]

    def num_tokens(self, item: MediaItem) -> int:
        return patch_grid(self.spec, item.pixels.shape).patches // self.spec.merge_size**2

    def multiplications(self, item: MediaItem) -> int:
        return self.spec.multiplications(patch_grid(self.spec, item.pixels.shape).patches)

    def encode(self, item: MediaItem) -> Tensor:
        assert not isinstance(item.pixels, RemotePixels)
        return self.forward(item.pixels)

    def warm_up(self) -> None:
        """Compile the kernels, with one layer on an item that is large enough to take every path."""
        side = self.spec.tile_size or self.spec.patch_size * self.spec.merge_size * _WARM_UP_TOKENS_A_SIDE
        self.forward(np.zeros((1, side, side, 3), np.uint8), num_layers=1)

    def forward(self, pixels: NDArray[np.uint8], num_layers: int | None = None) -> Tensor:
        """[tokens, the text model's hidden size] float32."""
        ops, spec, device, dtype = self.ops, self.spec, self.backend.device, self.backend.activation_dtype
        grid, cos_sin = patch_grid(spec, pixels.shape), None
        if spec.rope_theta:
            places = patch_places(grid, spec.merge_size, device)
            cos_sin = axial_cos_sin(places, spec.hidden_size // spec.num_heads, spec.rope_theta)
        residual = ops.affine(cut_patches(spec, pixels, grid, device).to(dtype), self.embedding, None, torch.float32)
        if self.positions is not None:
            residual += self.positions
        if self.first_norm:
            residual = ops.layer_norm(residual, self.first_norm, None, torch.float32)
        branch = None
        for block in self.blocks[:num_layers]:
            x = ops.layer_norm(residual, block.attention_norm, branch)
            branch = ops.affine(ops.attention(ops.affine(x, block.projection), spec.num_heads, cos_sin), block.output)
            branch = self._mlp(ops.layer_norm(residual, block.mlp_norm, branch), block)
        assert branch is not None
        x = ops.layer_norm(residual, self.last_norm, branch) if self.last_norm else residual.add_(branch).to(dtype)
        return self._in_rounds(self._project, x)

    def _mlp(self, x: Tensor, block: Block) -> Tensor:
        affine = self.ops.affine
        return self._in_rounds(lambda part: affine(affine(part, block.up, self.spec.gelu), block.down), x)

    def _project(self, x: Tensor) -> Tensor:
        for step, layer in zip(self.spec.projector, self.projector, strict=True):
            out_dtype = torch.float32 if layer is self.projector[-1] else None
            x = self.ops.affine(x.view(-1, step.in_features), layer, step.gelu, out_dtype)
        return x

    def _in_rounds(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function that treats each token by itself."""
        size = ROUND_PATCHES - ROUND_PATCHES % self.spec.merge_size**2
        return function(x) if len(x) <= size else torch.cat([function(part) for part in x.split(size)])
