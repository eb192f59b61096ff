"""The towers' ops on the CPU back end."""

import torch
from torch import Tensor

from farspan.kernels.cpu.attention.cache import HEAD_MULTIPLE
from farspan.kernels.cpu.norm import add_and_norm
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.kernel import ThreadPool
from farspan.kernels.cpu.vision.activation import add_bias
from farspan.kernels.cpu.vision.attention import attention
from farspan.kernels.cpu.vision.paged_attention import paged_attention
from farspan.kernels.interface import Ops
from farspan.kernels.interface.vision import Affine, Gelu, LayerNorm


class CpuVision:
    """The `VisionOps` of the CPU. With `paged`, attention runs on that back end, whose cache must not be fp8."""

    def __init__(self, ops: Ops, isa: InstructionSet, threads: ThreadPool, paged: Ops | None) -> None:
        self._ops, self._isa, self._threads, self._paged = ops, isa, threads, paged

    def affine(
        self, x: Tensor, layer: Affine, gelu: Gelu | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        return add_bias(self._threads, self._isa, self._ops.linear(x, layer.weight), layer.bias, gelu)

    def layer_norm(
        self,
        residual: Tensor,
        norm: LayerNorm,
        hidden_states: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        return add_and_norm(self._threads, residual, hidden_states, norm.weight, norm.bias, norm.eps)

    def attention(self, projected: Tensor, num_heads: int, cos_sin: Tensor | None = None) -> Tensor:
        if self._paged and projected.shape[1] % (3 * num_heads * HEAD_MULTIPLE) == 0:
            return paged_attention(self._paged, projected, num_heads, cos_sin)
        return attention(self._threads, self._isa, projected, num_heads, cos_sin)
