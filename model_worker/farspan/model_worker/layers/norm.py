"""RMSNorms: of the residual stream, of a result, and of a whole projection."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from farspan.kernels.shapes import ColumnNormShape, NormShape, Shape
from farspan.model_worker.layers.base import UNQUANTIZED, Formats, Layer, Loader, Role, TensorEntry, TensorTable, vector
from farspan.model_worker.layers.sharding import Shard, Split


class RMSNorm(Layer):
    """RMSNorm, fused with the residual connection before it. Its weight is `(stored + offset) * scale`."""

    def __init__(
        self,
        name: str,
        width: int,
        eps: float,
        offset: float = 0.0,
        scale: float = 1.0,
        residual_multiplier: float = 1.0,
        parameter: str = "weight",
    ) -> None:
        self.name, self.eps = f"{name}.{parameter}", eps
        self._width, self._offset, self._scale, self._residual_multiplier = width, offset, scale, residual_multiplier

    def tensors(self) -> TensorTable:
        return {self.name: TensorEntry((self._width,), Role.NORM, offset=self._offset)}

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        yield NormShape(self._width)

    def load(self, loader: Loader) -> None:
        self._ops = loader.ops
        self.weight = self.weight_from(loader.read_float32(self.name))

    def weight_from(self, stored: Tensor) -> Tensor:
        return (stored + self._offset) * self._scale

    def __call__(self, residual: Tensor, hidden_states: Tensor | None = None) -> Tensor:
        """Add `hidden_states`, or the ranks' parts of it, to the float32 `residual` in place. Returns it normed."""
        return self._ops.rms_norm(residual, self.weight, self.eps, hidden_states, self._residual_multiplier)

    def normalize(self, hidden_states: Tensor) -> Tensor:
        """The norm of a sublayer's result, or of the sum of the ranks' parts of it."""
        return self._ops.normalize(hidden_states, self.weight, self.eps)


class ProjectionNorm(Layer):
    """RMSNorms over all query heads at once, and over all key heads. A rank has some columns of each.

    The whole mean square is the mean of the ranks' own, also where several ranks have the same KV head.
    """

    def __init__(self, norms: Mapping[str, Split], columns: int, eps: float, shard: Shard) -> None:
        self._table = {f"{name}.weight": vector(channels, Role.NORM) for name, channels in norms.items()}
        queries, keys = (len(channels.own) for channels in norms.values())
        self._widths, self._columns, self._eps, self._ranks = (queries, keys), columns, eps, shard.size

    def tensors(self) -> TensorTable:
        return self._table

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        yield ColumnNormShape(self._widths, self._columns)

    def load(self, loader: Loader) -> None:
        self._ops, self._all_reduce = loader.ops, loader.all_reduce
        # The op gets the sum over n ranks, and w / sqrt(sum / n + eps) is w * sqrt(n) / sqrt(sum + n * eps).
        self._weight = torch.cat([loader.read_float32(name) for name in self._table]) * self._ranks**0.5

    def __call__(self, projected: Tensor) -> None:
        """Norm the queries and keys of a fused projection in place."""
        sums = self._all_reduce(self._ops.mean_squares(projected, self._widths))
        self._ops.normalize_columns(projected, self._widths, sums, self._weight, self._eps * self._ranks)
