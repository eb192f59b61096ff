"""The base class of layers that keep something of earlier tokens."""

from abc import ABC, abstractmethod

from torch import Tensor

from farspan.kernels.recurrent import StateCache
from farspan.kernels.specs import LayerCache
from farspan.kv_store.cache_spec import BoundedSpec
from farspan.model_worker.layers.base import Layer
from farspan.model_worker.layers.batch import AttentionMetadata

Cache = LayerCache | StateCache


class CachedLayer(Layer, ABC):
    """Attention of any kind. It has one cache, which its calls are given, and cache specs of one kind."""

    @property
    def is_bounded(self) -> bool:
        return isinstance(self.cache_specs()[0], BoundedSpec)

    @abstractmethod
    def new_cache(self, num_pages: int, max_drafts: int = 0) -> Cache:
        """`max_drafts` is the most draft tokens that a sequence has in a step."""

    @abstractmethod
    def __call__(self, projected: Tensor, metadata: AttentionMetadata, cache: Cache) -> Tensor:
        """Take in every token's row of the input projection, and return the outputs' rows."""

    def accept_drafts(self, positions: Tensor, metadata: AttentionMetadata, cache: Cache) -> None:
        """Advance a recurrent state over these draft tokens of the last step. Keys and values are in place already."""
