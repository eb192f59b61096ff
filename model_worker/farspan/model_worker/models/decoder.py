"""The frame of a decoder-only language model: embedding, layers, final norm and head."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from farspan.kernels.specs import LayerCache, TokenPlacement
from farspan.model_worker.layers.attention import Attention
from farspan.model_worker.layers.base import Layer, Loader
from farspan.model_worker.layers.batch import AttentionMetadata, ForwardBatch
from farspan.model_worker.layers.embedding import VocabParallelEmbedding
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.spec import LayerSpec, ModelSpec


class DecoderLayer(Layer, ABC):
    """One block of an architecture. It may call only the back end's ops, so that a CPU graph can replay it."""

    attention: Attention

    @abstractmethod
    def forward(
        self, hidden_states: Tensor | None, residual: Tensor, metadata: AttentionMetadata, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """The residual stream is `residual + hidden_states`, before and after. The next norm adds the two."""


@dataclass(frozen=True, slots=True)
class Architecture:
    """What a family's file gives the frame: its layer, and the checkpoint's names outside the layers."""

    layer: Callable[[str, ModelSpec, LayerSpec, Shard], DecoderLayer]  # the first argument is its name
    body: str = "model"
    head: str = "lm_head"
    norm_offset: float = 0.0
    unused: re.Pattern[str] = re.compile(r".*\.rotary_emb\.inv_freq")  # tensors that are known and not needed


@dataclass(frozen=True, slots=True)
class ModelOutput:
    hidden_states: Tensor  # [outputs, hidden], normed
    aux_hidden_states: tuple[Tensor, ...] = ()  # [tokens, hidden] float32: the residual stream entering each aux layer


class CausalLM(Layer):
    """One rank's shard of a language model."""

    def __init__(self, architecture: Architecture, spec: ModelSpec, shard: Shard) -> None:
        body, hidden, tied = architecture.body, spec.hidden_size, spec.tied_embeddings
        self.spec, self.unused_tensors = spec, architecture.unused
        self.aux_layers: tuple[int, ...] = ()  # ascending; an EAGLE3 draft reads their inputs
        self.embedding = VocabParallelEmbedding(
            f"{body}.embed_tokens", architecture.head, spec.vocab_size, hidden, tied, spec.embedding_scale, shard
        )
        self.layers = [architecture.layer(f"{body}.layers.{n}", spec, it, shard) for n, it in enumerate(spec.layers)]
        self.norm = RMSNorm(
            f"{body}.norm", hidden, spec.norm_eps, architecture.norm_offset, spec.logit_scale, spec.residual_multiplier
        )

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.ops, self.rotary = loader.ops, Rotary(self.spec.rope, loader.ops.device)

    def new_caches(self, num_pages: int) -> list[LayerCache]:
        return [layer.attention.new_cache(num_pages) for layer in self.layers]

    def forward(self, batch: ForwardBatch, caches: list[LayerCache]) -> ModelOutput:
        """Cache every token, and return the final hidden states of those that the batch asks for."""
        placement = TokenPlacement(batch.slots, self.rotary.cos_sin(batch.positions))
        residual = self.embedding(batch.token_ids)
        if batch.media is not None:
            residual.index_copy_(0, batch.media.rows, batch.media.embeddings)
        return self.run_layers(residual, AttentionMetadata(placement, batch.attention, batch.outputs), caches)

    def run_layers(self, residual: Tensor, metadata: AttentionMetadata, caches: list[LayerCache]) -> ModelOutput:
        for_all_tokens, hidden_states, aux = replace(metadata, outputs=None), None, []
        for number, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            for _ in range(self.aux_layers.count(number)):
                aux.append(self.ops.clone(residual))
                self.norm(aux[-1], hidden_states)  # for its addition alone
            own_metadata = metadata if layer is self.layers[-1] else for_all_tokens
            hidden_states, residual = layer.forward(hidden_states, residual, own_metadata, cache)
        return ModelOutput(self.norm(residual, hidden_states), tuple(aux))

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.embedding.logits(hidden_states)
