"""The token embedding and the output head."""

from collections.abc import Iterator

import torch
from torch import Tensor

from farspan.kernels.shapes import ElementwiseShape, LinearShape, Shape
from farspan.model_worker.layers.base import (
    UNQUANTIZED,
    Cost,
    Formats,
    Layer,
    Loader,
    Role,
    TensorEntry,
    TensorSlice,
    TensorTable,
)
from farspan.model_worker.layers.sharding import Shard


class VocabParallelEmbedding(Layer):
    """The embedding table and the head, which are one matrix if `tied`. A rank has some rows of each.

    Every rank must make the same calls.
    """

    def __init__(
        self,
        name: str,
        head_name: str,
        vocab_size: int,
        hidden_size: int,
        tied: bool,
        scale: float,
        shard: Shard,
        logit_cap: float | None = None,
    ) -> None:
        self.name, self.untied_head_name = f"{name}.weight", f"{head_name}.weight"
        self.head_name = self.name if tied else self.untied_head_name
        self._rows, self._hidden_size = shard.split_padded(vocab_size), hidden_size
        self._tied, self._scale, self._logit_cap = tied, scale, logit_cap

    def tensors(self) -> TensorTable:
        shape, cut = (self._rows.whole, self._hidden_size), TensorSlice(0, self._rows.own)
        if self._tied:
            return {self.name: TensorEntry(shape, pack=self.name, slice=cut)}
        table = TensorEntry(shape, Role.EMBEDDING, slice=cut, scale=self._scale)
        return {self.name: table, self.head_name: TensorEntry(shape, slice=cut)}

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        for name in self.tensors():
            yield LinearShape(len(self._rows.own), self._hidden_size, formats.get(name), is_table=name == self.name)
        if self._logit_cap:
            yield ElementwiseShape("soft_cap", len(self._rows.own))

    def cost(self) -> Cost:
        return Cost(head_weights=len(self._rows.own) * self._hidden_size)

    def load(self, loader: Loader) -> None:
        self._ops, self._collectives, self._all_reduce = loader.ops, loader.collectives, loader.all_reduce
        self.table = loader.ops.pack_linear(loader.read(self.name), loader.ops.dtype)
        self.head = self.table if self._tied else loader.ops.pack_linear(loader.read(self.head_name))

    def __call__(self, token_ids: Tensor) -> Tensor:
        """[tokens, hidden] float32."""
        if self._collectives is None:
            return self._ops.embed(token_ids, self.table, self._scale)
        own_ids = token_ids - self._rows.own.start
        nearest = own_ids.clamp(0, len(self._rows.own) - 1)
        rows = self._ops.embed(nearest, self.table, self._scale)
        return self._ops.sum_partials(self._all_reduce(rows.masked_fill_((nearest != own_ids)[:, None], 0)))

    def logits(self, hidden_states: Tensor) -> Tensor:
        """[rows, vocabulary] float32. Only the leader gets them all, and a follower its own columns."""
        own = self._ops.linear(hidden_states, self.head, torch.float32)
        if self._logit_cap:
            own = self._ops.soft_cap(own, self._logit_cap)
        return self._collectives.gather_columns(own, self._rows.whole) if self._collectives else own
