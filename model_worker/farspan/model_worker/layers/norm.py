"""RMSNorm."""

from collections.abc import Iterator

from torch import Tensor

from farspan.kernels.shapes import NormShape, Shape
from farspan.model_worker.layers.base import UNQUANTIZED, Formats, Layer, Loader, Role, TensorEntry, TensorTable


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
    ) -> None:
        self.name, self.eps = f"{name}.weight", eps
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
