"""Builds a tower, handing one tensor at a time to the back end."""

from collections.abc import Callable

import torch
from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.kernels.interface.vision import Affine, LayerNorm
from farspan.model_worker.multimodal.vision.patches import Grid, patch_places
from farspan.model_worker.multimodal.vision.spec import ATTENTION, LAYER, MLP, NORMS, PATCHES, POSITIONS, TowerSpec
from farspan.model_worker.multimodal.vision.tower import Block, Tower


def load_tower(spec: TowerSpec, ops: Ops, read: Callable[[str], Tensor]) -> Tower:
    """`read` is called once for each name in the tower's table."""
    loader = _Loader(spec, ops, read)
    return Tower(
        backend=ops,
        ops=ops.vision,
        spec=spec,
        embedding=loader.embedding(),
        positions=loader.positions(spec.tile_size // spec.patch_size) if spec.tile_size else None,
        first_norm=loader.norm(spec.prefix + spec.first_norm) if spec.first_norm else None,
        blocks=tuple(loader.block(spec.prefix + LAYER.format(number)) for number in range(spec.num_layers)),
        last_norm=loader.norm(spec.prefix + spec.last_norm) if spec.last_norm else None,
        projector=tuple(loader.affine(step.name, has_bias=step.has_bias) for step in spec.projector),
    )


class _Loader:
    def __init__(self, spec: TowerSpec, ops: Ops, read: Callable[[str], Tensor]) -> None:
        self._spec = spec
        self._ops = ops
        self._read = read

    def embedding(self) -> Affine:
        """The patch projection of `(byte / 255 - mean) / std`, as one of the bytes, which every type holds exactly."""
        spec, name = self._spec, self._spec.prefix + PATCHES
        weight = self._read(f"{name}.weight").to("cpu", torch.float64).movedim(1, -1) / torch.tensor(spec.std)
        bias = -(weight * torch.tensor(spec.mean)).flatten(1).sum(dim=1)
        if spec.patch_bias:
            bias += self._read(f"{name}.bias").cpu()
        return Affine(self._ops.pack_linear(weight.flatten(1) / 255, torch.float32), self._float32(bias))

    def positions(self, side: int) -> Tensor:
        _, rows, columns = patch_places(Grid(1, side, side), self._spec.merge_size, self._ops.device).T
        return self._float32(self._read(f"{self._spec.prefix}{POSITIONS}.weight"))[rows * side + columns]

    def block(self, prefix: str) -> Block:
        attention_norm, mlp_norm = (self.norm(prefix + name) for name in NORMS)
        *parts, output = (prefix + name for name in ATTENTION)
        up, down = (self.affine(prefix + name) for name in MLP)
        return Block(attention_norm, self.affine(*parts), self.affine(output), mlp_norm, up, down)

    def norm(self, name: str) -> LayerNorm:
        weight, bias = (self._float32(self._read(f"{name}.{part}")) for part in ("weight", "bias"))
        return LayerNorm(weight, bias, self._spec.norm_eps)

    def affine(self, *names: str, has_bias: bool = True) -> Affine:
        """The layers `names` side by side."""
        weight = self._ops.pack_linear(torch.cat([self._read(f"{name}.weight") for name in names]))
        if not has_bias:
            return Affine(weight, torch.zeros(weight.out_features, device=self._ops.device))
        return Affine(weight, torch.cat([self._float32(self._read(f"{name}.bias")) for name in names]))

    def _float32(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._ops.device, torch.float32, copy=True)
