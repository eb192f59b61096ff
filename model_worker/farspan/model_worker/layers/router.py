"""The router of a mixture of experts."""

import torch
from torch import Tensor

from farspan.kernels.shapes import RouterShape
from farspan.kernels.specs import Routing
from farspan.model_worker.layers.base import Layer, Loader, Role, TensorEntry, TensorTable


class Router(Layer):
    """Chooses each token's experts. Every rank has all of it, in float32. The vectors are given by their names.

    `logit_bias` is added to the logits, `choice_bias` counts only in the choice, and `scales` multiply the weights.
    """

    def __init__(
        self,
        name: str,
        num_experts: int,
        hidden_size: int,
        logit_bias: str | None = None,
        choice_bias: str | None = None,
        scales: str | None = None,
    ) -> None:
        self._name, self._shape, self._vectors = name, (num_experts, hidden_size), (logit_bias, choice_bias, scales)

    def tensors(self) -> TensorTable:
        roles = zip(self._vectors, (Role.BIAS, Role.BIAS, Role.NORM), strict=True)
        vectors = {name: TensorEntry(self._shape[:1], role) for name, role in roles if name}
        return {self._name: TensorEntry(self._shape, Role.ROUTER)} | vectors

    def shape(self, routing: Routing) -> RouterShape:
        logit_bias, choice_bias, scales = map(bool, self._vectors)
        return RouterShape(*self._shape, routing, choice_bias, logit_bias, scales)

    def load(self, loader: Loader) -> None:
        self._ops, weight = loader.ops, loader.read(self._name)
        logit_bias, self.choice_bias, self._scales = (
            loader.read_float32(name) if name else None for name in self._vectors
        )
        self.weight = loader.ops.pack_linear(weight, torch.float32, logit_bias)

    def __call__(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Expert ids and weights, as from `Ops.route`."""
        return self._ops.route(x, self.weight, self.choice_bias, routing, self._scales)
