"""Linear layers, divided among ranks by their outputs or by their inputs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from farspan.kernels.formats import matrix
from farspan.kernels.formats.matrix import Weight, format_of
from farspan.kernels.interface import PackedLinear
from farspan.kernels.shapes import LinearShape, Shape
from farspan.model_worker.layers.base import (
    UNQUANTIZED,
    Cost,
    Formats,
    Layer,
    Loader,
    TensorEntry,
    TensorSlice,
    TensorTable,
    vector,
)
from farspan.model_worker.layers.sharding import Split


class Linear(Layer):
    """`x @ weight.T + bias`, where `weight` is one or more of the checkpoint's matrices, one below the other.

    Neighbours of one format make one product.
    """

    def __init__(self, matrices: TensorTable, biases: TensorTable | None = None) -> None:
        """`biases` has one for each matrix, or none."""
        self._matrices, self._biases = matrices, biases or {}
        shapes = [entry.own_shape for entry in matrices.values()]
        self.out_features, self.in_features = sum(rows for rows, _ in shapes), shapes[0][1]

    def tensors(self) -> TensorTable:
        return self._biases | self._matrices

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        for form, names in groupby(self._matrices, formats.get):
            outputs = sum(self._matrices[name].own_shape[0] for name in names)
            yield LinearShape(outputs, self.in_features, form, has_bias=bool(self._biases))

    def cost(self) -> Cost:
        size = self.out_features * self.in_features
        return Cost(multiplications=size, weights=size)

    def load(self, loader: Loader) -> None:
        self._ops = loader.ops
        biases = [loader.read_float32(name) for name in self._biases]
        self.weights: list[PackedLinear] = []
        for _, run in groupby(map(loader.read, self._matrices), format_of):
            matrices = list(run)
            bias = torch.cat([biases.pop(0) for _ in matrices]) if biases else None
            self.weights.append(loader.ops.pack_linear(concatenate(matrices), bias=bias))

    def __call__(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        products = [self._ops.linear(x, weight, out_dtype) for weight in self.weights]
        return products[0] if len(products) == 1 else self._ops.concatenate(products)


class ColumnParallelLinear(Linear):
    """Projections of one input, fused. A rank computes some outputs of each. `name` has a `{}` for their keys."""

    def __init__(self, name: str, in_features: int, outputs: Mapping[str, Split], has_bias: bool = False) -> None:
        entries = {
            f"{name.format(key)}.weight": TensorEntry((it.whole, in_features), pack=name, slice=TensorSlice(0, it.own))
            for key, it in outputs.items()
        }
        super().__init__(entries, {f"{name.format(key)}.bias": vector(it) for key, it in outputs.items() if has_bias})


class RowParallelLinear(Linear):
    """A projection of which a rank has some of the inputs. The next norm adds the ranks' results."""

    def __init__(self, name: str, inputs: Split, out_features: int, has_bias: bool = False) -> None:
        entry = TensorEntry((out_features, inputs.whole), pack=name, slice=TensorSlice(1, inputs.own))
        bias = {f"{name}.bias": vector(Split.unsplit(out_features))} if has_bias and inputs.is_first else {}
        super().__init__({f"{name}.weight": entry}, bias)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._all_reduce = loader.all_reduce

    def __call__(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return self._all_reduce(super().__call__(x, out_dtype))


def concatenate(parts: Sequence[Any], dim: int = 0) -> Weight:
    """Join tensors, or quantized matrices of one format."""
    first: Weight = parts[0]
    if len(parts) == 1:
        return first
    return torch.cat(list(parts), dim) if isinstance(first, Tensor) else matrix.concatenate(parts, dim)
