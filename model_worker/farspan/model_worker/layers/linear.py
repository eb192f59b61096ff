"""Linear layers, divided among ranks by their outputs or by their inputs."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from farspan.kernels.formats import matrix
from farspan.kernels.formats.matrix import MXFP8, Weight
from farspan.kernels.shapes import LinearShape, Shape
from farspan.model_worker.layers.base import Cost, Layer, Loader, TensorEntry, TensorSlice, TensorTable
from farspan.model_worker.layers.sharding import Split


class Linear(Layer):
    """`x @ weight.T`, where `weight` is one or more of the checkpoint's matrices, one below the other."""

    def __init__(self, matrices: TensorTable) -> None:
        self._matrices = matrices
        shapes = [entry.own_shape for entry in matrices.values()]
        self.out_features, self.in_features = sum(rows for rows, _ in shapes), shapes[0][1]

    def tensors(self) -> TensorTable:
        return self._matrices

    def shapes(self, mxfp8: Set[str] = frozenset()) -> Iterator[Shape]:
        yield LinearShape(self.out_features, self.in_features, MXFP8 if self._matrices.keys() <= mxfp8 else None)

    def cost(self) -> Cost:
        size = self.out_features * self.in_features
        return Cost(multiplications=size, weights=size)

    def load(self, loader: Loader) -> None:
        self._ops = loader.ops
        self.weight = loader.ops.pack_linear(concatenate([loader.read(name) for name in self._matrices]))

    def __call__(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return self._ops.linear(x, self.weight, out_dtype)


class ColumnParallelLinear(Linear):
    """Projections of one input, fused. A rank computes some outputs of each. `name` has a `{}` for their keys."""

    def __init__(self, name: str, in_features: int, outputs: Mapping[str, Split]) -> None:
        entries = {
            f"{name.format(key)}.weight": TensorEntry((it.whole, in_features), pack=name, slice=TensorSlice(0, it.own))
            for key, it in outputs.items()
        }
        super().__init__(entries)


class RowParallelLinear(Linear):
    """A projection of which a rank has some of the inputs. The next norm adds the ranks' results."""

    def __init__(self, name: str, inputs: Split, out_features: int) -> None:
        entry = TensorEntry((out_features, inputs.whole), pack=name, slice=TensorSlice(1, inputs.own))
        super().__init__({f"{name}.weight": entry})

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._all_reduce = loader.all_reduce

    def __call__(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return self._all_reduce(super().__call__(x, out_dtype))


def concatenate(parts: Sequence[Any], dim: int = 0) -> Weight:
    """Join tensors, or MXFP8 matrices."""
    first: Weight = parts[0]
    if len(parts) == 1:
        return first
    return torch.cat(list(parts), dim) if isinstance(first, Tensor) else matrix.concatenate(parts, dim)
