"""The towers' ops in plain torch: float64, rounded once to float32."""

import torch
from torch import Tensor
from torch.nn import functional

from farspan.kernels.formats.row_major import matrix_of
from farspan.kernels.interface.vision import Affine, Gelu, LayerNorm
from farspan.kernels.reference.linear import linear

_QUERIES_AT_ONCE = 256


class ReferenceVision:
    def affine(
        self, x: Tensor, layer: Affine, gelu: Gelu | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        out = linear(x, matrix_of(layer.weight)) + layer.bias
        if gelu is not None:
            out = functional.gelu(out, approximate="tanh" if gelu is Gelu.TANH else "none")
        return out.float()

    def layer_norm(
        self,
        residual: Tensor,
        norm: LayerNorm,
        hidden_states: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if hidden_states is not None:
            residual += hidden_states.float()
        centred = residual.double() - residual.double().mean(dim=1, keepdim=True)
        deviation = (centred.square().mean(dim=1, keepdim=True) + norm.eps).sqrt()
        return (centred / deviation * norm.weight + norm.bias).float()

    def attention(self, projected: Tensor, num_heads: int, cos_sin: Tensor | None = None) -> Tensor:
        queries, keys, values = projected.double().view(len(projected), 3, num_heads, -1).permute(1, 2, 0, 3)
        if cos_sin is not None:
            queries, keys = _rotated(queries, cos_sin), _rotated(keys, cos_sin)
        scaled = queries * queries.shape[-1] ** -0.5
        parts = [(part @ keys.mT).softmax(dim=-1) @ values for part in scaled.split(_QUERIES_AT_ONCE, dim=1)]
        return torch.cat(parts, dim=1).transpose(0, 1).flatten(1).float()


def _rotated(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=1)
    first, second, rest = heads.tensor_split([cos.shape[1], cos_sin.shape[1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
