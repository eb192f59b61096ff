"""Softmax attention whose result is multiplied by the sigmoid of a gate."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import Weight
from farspan.kernels.shapes import ElementwiseShape, Shape
from farspan.model_worker.layers.base import UNQUANTIZED, Formats, Loader, TensorSlice, TensorTable
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.linear import Linear
from farspan.model_worker.layers.self_attention import SelfAttention


class GatedAttention(SelfAttention):
    """The checkpoint's `q_proj` has each head's query and then its gate. The gates become a projection of their own."""

    def __init__(self, plain: SelfAttention, head_dim: int) -> None:
        super().__init__(plain.attention, plain.qkv_proj, plain.o_proj)
        self._name, entry = next(iter(plain.qkv_proj.tensors().items()))
        self.gate_proj, self._head_dim = Linear({self._name: entry}), head_dim

    def tensors(self) -> TensorTable:
        entry = (table := super().tensors())[self._name]
        assert entry.slice is not None
        rows = TensorSlice(0, range(2 * entry.slice.own.start, 2 * entry.slice.own.stop))
        return table | {self._name: replace(entry, shape=(2 * entry.shape[0], entry.shape[1]), slice=rows)}

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        yield from super().shapes(formats)
        yield ElementwiseShape("sigmoid_gate", self.gate_proj.out_features)

    def load(self, loader: Loader) -> None:
        self._ops, halves = loader.ops, list[Weight]()

        def read(name: str) -> Weight:
            """`q_proj` is asked for twice: for the queries, and then for the gates."""
            if name != self._name:
                return loader.read(name)
            if not halves:
                both = loader.read(name)
                rows = torch.arange(both.shape[0], device=loader.ops.device).view(-1, 2, self._head_dim)
                halves.extend(both[half.flatten()] for half in rows.unbind(1))
            return halves.pop(0)

        super().load(replace(loader, read=read))

    def __call__(self, x: Tensor, metadata: AttentionMetadata, cache: Cache) -> Tensor:
        attended = self.attention(self.qkv_proj(x), metadata, cache)
        return self.o_proj(self._ops.sigmoid_gate(attended, self.gate_proj(metadata.select_outputs(x))))
