"""The base class of draft models, such as an EAGLE3 draft or a checkpoint's own MTP head."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.model_worker.layers.base import Layer, Loader, TensorTable
from farspan.model_worker.layers.batch import ForwardBatch
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.loading.shard_reader import read_whole
from farspan.model_worker.loading.sources import TensorSource
from farspan.model_worker.models.decoder import CausalLM


@dataclass(frozen=True, slots=True)
class LoadedTarget:
    """What a draft may borrow from the model that it drafts for."""

    model: CausalLM  # this rank's shard
    loader: Loader
    source: TensorSource
    table: TensorTable

    def read_whole(self, name: str) -> Tensor:
        """One of its tensors, unsharded and as floats."""
        return read_whole(self.source, self.table, name)


class DraftModel(Layer, ABC):
    """A rank's part of a model that reads a position's hidden state and the next token, and predicts the one after."""

    ops: Ops  # once it is loaded
    hidden_size: int
    target_ids: Tensor | None = None  # [draft vocabulary] int64; None if the vocabulary is the target's

    @property
    @abstractmethod
    def weights_per_token(self) -> int:
        """Those that drafting a token reads, over all ranks."""

    def describe(self) -> str:
        """Its settings, beside those in the target's config. Ranks must agree on them."""
        return type(self).__name__

    @abstractmethod
    def new_cache(self, num_pages: int) -> Cache: ...

    @abstractmethod
    def fuse(self, aux: tuple[Tensor, ...]) -> Tensor:
        """The draft's float32 state for each position, from the target's aux hidden states."""

    @abstractmethod
    def forward(self, batch: ForwardBatch, states: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
        """Cache every token, overwriting `states`. For the outputs, return the head's input and the next state."""

    @abstractmethod
    def logits(self, final: Tensor) -> Tensor:
        """[rows, draft vocabulary] float32. Only the leader gets them all."""
