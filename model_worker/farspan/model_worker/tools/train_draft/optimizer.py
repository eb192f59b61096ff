"""Muon for the matrices, which learns more from few tokens than Adam does, and Adam for the norms.

Torch's own Muon works in bfloat16, which most processors multiply tens of times more slowly than float32.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1
# Three rounds of a quintic in the singular values, each tuned to lift the small ones toward 1 without overshooting.
_ROUNDS = ((4.0848, -6.8946, 2.9270), (3.9505, -6.3029, 2.6377), (3.4445, -4.7750, 2.0315))


class Optimizer:
    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self._weights = list(weights)
        self._momenta = {weight: torch.zeros_like(weight) for weight in self._weights if weight.ndim == 2}
        self._adam = torch.optim.Adam([weight for weight in self._weights if weight.ndim == 1], betas=(0.9, 0.95))

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        nn.utils.clip_grad_norm_(self._weights, 1.0)
        for weight, momentum in self._momenta.items():
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            update = _orthogonalized(weight.grad.lerp(momentum, _MOMENTUM))
            weight.mul_(1 - learning_rate * _WEIGHT_DECAY)
            weight.sub_(update, alpha=learning_rate * 0.2 * max(weight.shape) ** 0.5)  # as large as Adam's steps
        self._adam.param_groups[0]["lr"] = 3 * learning_rate
        self._adam.step()
        for weight in self._weights:
            weight.grad = None


def _orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    gram = matrix @ matrix.T
    bound = gram.norm().clamp(min=1e-30)  # at least the largest singular value, squared
    matrix, gram = matrix / bound.sqrt(), gram / bound
    for number, (first, third, fifth) in enumerate(_ROUNDS):
        gram = matrix @ matrix.T if number else gram
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), matrix, beta=first)
    return matrix
