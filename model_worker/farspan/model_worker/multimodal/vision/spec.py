"""A vision tower described as data, and the tensors that its checkpoint must hold."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from farspan.kernels.interface.vision import Gelu
from farspan.kernels.shapes import AffineShape, LayerNormShape, Shape, VisionAttentionShape
from farspan.model_worker.layers.base import Role, TensorEntry

ROUND_PATCHES = 8192  # MLPs take this many at a time, which bounds their wide activations


@dataclass(frozen=True, slots=True)
class Projection:
    """One linear layer of the projector. A `merged` one reads a token's patches side by side."""

    name: str
    in_features: int
    out_features: int
    gelu: Gelu | None = None
    merged: bool = False
    has_bias: bool = True


@dataclass(frozen=True, slots=True)
class TowerSpec:
    """A pre-norm transformer over patches, then a projector that makes one token of `merge_size` squared of them.

    Names lack their `.weight` or `.bias`, and all but the projector's are relative to `prefix`.
    """

    prefix: str
    hidden_size: int
    mlp_width: int
    num_layers: int
    num_heads: int
    gelu: Gelu
    norm_eps: float
    patch_size: int
    merge_size: int
    max_patches: int  # of an item
    projector: tuple[Projection, ...]
    mean: tuple[float, ...]  # of red, green and blue in [0, 1], like `std`
    std: tuple[float, ...]
    patch_frames: int | None = None  # None for a tower of still images
    max_frames: int = 1
    tile_size: int | None = None  # the one side that a tower with learned positions takes
    rope_theta: float | None = None
    patch_bias: bool = False
    first_norm: str | None = None
    last_norm: str | None = None

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return 3, *([self.patch_frames] if self.patch_frames else []), self.patch_size, self.patch_size

    @property
    def patch_values(self) -> int:
        return 3 * (self.patch_frames or 1) * self.patch_size**2

    @property
    def position_bytes(self) -> int:
        """Of the learned position embeddings, in float32."""
        return 4 * ((self.tile_size or 0) // self.patch_size) ** 2 * self.hidden_size

    def multiplications(self, patches: int) -> int:
        hidden = self.hidden_size
        layer = hidden * (4 * hidden + 2 * self.mlp_width + 2 * patches)
        total, rows = patches * (self.patch_values * hidden + self.num_layers * layer), patches
        for step in self.projector:
            rows //= self.merge_size**2 if step.merged else 1
            total += rows * step.in_features * step.out_features
        return total

    def working_bytes(self, activation_bytes: int) -> int:
        """A bound on the activations of the largest item."""
        widest = max(self.mlp_width, *(step.out_features for step in self.projector))
        per_patch = self.patch_values * (1 + activation_bytes) + self.hidden_size * (8 + 8 * activation_bytes)
        output = self.max_patches // self.merge_size**2 * self.projector[-1].out_features * 4
        rounds = min(self.max_patches, ROUND_PATCHES) * 3 * widest * activation_bytes
        return self.max_patches * per_patch + 2 * output + rounds


PATCHES, POSITIONS = "embeddings.patch_embedding", "embeddings.position_embedding"
LAYER = "encoder.layers.{}."
NORMS = ("layer_norm1", "layer_norm2")
ATTENTION = tuple(f"self_attn.{part}_proj" for part in ("q", "k", "v", "out"))
MLP = ("mlp.fc1", "mlp.fc2")


def tower_table(spec: TowerSpec) -> dict[str, TensorEntry]:
    hidden = spec.hidden_size
    table = dict(_linear(spec.prefix + PATCHES, (hidden, *spec.patch_shape), spec.patch_bias))
    if spec.tile_size:
        table[f"{spec.prefix}{POSITIONS}.weight"] = TensorEntry(((spec.tile_size // spec.patch_size) ** 2, hidden))
    layers = [LAYER.format(number) for number in range(spec.num_layers)]
    for name in (spec.first_norm, spec.last_norm, *(layer + norm for layer in layers for norm in NORMS)):
        if name:
            table[f"{spec.prefix}{name}.weight"] = TensorEntry((hidden,), Role.NORM)
            table[f"{spec.prefix}{name}.bias"] = TensorEntry((hidden,), Role.BIAS)
    shapes = [(hidden, hidden)] * len(ATTENTION) + [(spec.mlp_width, hidden), (hidden, spec.mlp_width)]
    for layer in layers:
        for name, shape in zip(ATTENTION + MLP, shapes, strict=True):
            table.update(_linear(spec.prefix + layer + name, shape))
    for step in spec.projector:
        table.update(_linear(step.name, (step.out_features, step.in_features), step.has_bias))
    return table


def tower_shapes(spec: TowerSpec) -> Iterator[Shape]:
    """The tower's ops with their sizes, as the loader packs them."""
    hidden, head_dim = spec.hidden_size, spec.hidden_size // spec.num_heads
    yield AffineShape(hidden, spec.patch_values, dtype=torch.float32)
    yield from (LayerNormShape(hidden) for name in (spec.first_norm, spec.last_norm) if name)
    for _ in range(spec.num_layers):
        yield from (LayerNormShape(hidden), AffineShape(3 * hidden, hidden), AffineShape(hidden, hidden))
        yield VisionAttentionShape(spec.num_heads, head_dim, head_dim // 6 * 6 if spec.rope_theta else 0)
        yield from (LayerNormShape(hidden), AffineShape(spec.mlp_width, hidden, spec.gelu))
        yield AffineShape(hidden, spec.mlp_width)
    yield from (AffineShape(step.out_features, step.in_features, step.gelu) for step in spec.projector)


def _linear(name: str, shape: tuple[int, ...], has_bias: bool = True) -> Iterator[tuple[str, TensorEntry]]:
    yield f"{name}.weight", TensorEntry(shape)
    if has_bias:
        yield f"{name}.bias", TensorEntry(shape[:1], Role.BIAS)
