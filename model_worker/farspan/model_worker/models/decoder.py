"""The frame of a decoder-only language model: embedding, layers, final norm and head."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from farspan.kernels.specs import TokenPlacement
from farspan.kv_store.cache_spec import joint_bounded_spec
from farspan.model_worker.layers.base import Layer, Loader
from farspan.model_worker.layers.batch import AttentionMetadata, BoundedBatch, ForwardBatch, OutputRows
from farspan.model_worker.layers.cached import Cache, CachedLayer
from farspan.model_worker.layers.embedding import VocabParallelEmbedding
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.rotary import RopeSpec, Rotary
from farspan.model_worker.layers.self_attention import SelfAttention
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.spec import LayerSpec, ModelSpec


class DecoderLayer(Layer, ABC):
    """One block of an architecture. It may call only the back end's ops, so that a CPU graph can replay it."""

    self_attn: SelfAttention

    @property
    def attention(self) -> CachedLayer:
        return self.self_attn.attention

    @abstractmethod
    def forward(
        self, hidden_states: Tensor | None, residual: Tensor, metadata: AttentionMetadata, cache: Cache
    ) -> tuple[Tensor | None, Tensor]:
        """The residual stream is `residual + hidden_states`, before and after. The next norm adds the two."""


@dataclass(frozen=True, slots=True)
class Architecture:
    """What a family's file gives the frame: its layer, and the checkpoint's names outside the layers."""

    layer: Callable[[str, ModelSpec, LayerSpec, Shard], DecoderLayer]  # the first argument is its name
    body: str = "model"
    head: str = "lm_head"
    norm_offset: float = 0.0
    unused: re.Pattern[str] = re.compile(r".*\.rotary_emb\.inv_freq")  # tensors that are known and not needed
    other_prefixes: Mapping[str, str] = field(default_factory=dict)  # that some checkpoints have, with the model's
    mtp_head: str | None = None  # where a checkpoint may have one that can draft
    interleaves_experts: bool = False  # stacked gate and up rows alternate, and are columns unless quantized
    has_head_blocks: bool = False  # FP8 blocks may restart at each KV head


@dataclass(frozen=True, slots=True)
class ModelOutput:
    hidden_states: Tensor  # [outputs, hidden], normed
    aux_hidden_states: tuple[Tensor, ...] = ()  # [tokens, hidden], for each of `CausalLM.aux_layers`


class CausalLM(Layer):
    """One rank's shard of a language model."""

    def __init__(self, architecture: Architecture, spec: ModelSpec, shard: Shard) -> None:
        body, hidden, tied = architecture.body, spec.hidden_size, spec.tied_embeddings
        self.spec, self.architecture = spec, architecture
        self.aux_layers: tuple[int, ...] = ()  # ascending: a draft reads their inputs, or past the last the result
        self.embedding = VocabParallelEmbedding(
            f"{body}.embed_tokens",
            architecture.head,
            spec.vocab_size,
            hidden,
            tied,
            spec.embedding_scale,
            shard,
            spec.logit_cap,
        )
        self.layers = [architecture.layer(f"{body}.layers.{n}", spec, it, shard) for n, it in enumerate(spec.layers)]
        self.norm = RMSNorm(
            f"{body}.norm", hidden, spec.norm_eps, architecture.norm_offset, spec.logit_scale, spec.residual_multiplier
        )
        self.bounded_spec = joint_bounded_spec(self.cache_specs())
        kinds = [
            (it.rope or spec.rope, layer.attention.is_bounded)
            for it, layer in zip(spec.layers, self.layers, strict=True)
        ]
        self._kinds = list(dict.fromkeys(kinds))  # layers of one kind share their metadata
        self._kind_of_layer = [self._kinds.index(kind) for kind in kinds]

    @property
    def is_recurrent(self) -> bool:
        return self.bounded_spec is not None and self.bounded_spec.is_recurrent

    def skips(self, tensor: str) -> bool:
        """Whether a checkpoint's tensor is known and not needed."""
        layer = re.match(rf"{re.escape(self.architecture.body)}\.layers\.(\d{{1,9}})\.", tensor)
        is_mtp = layer is not None and 0 <= int(layer[1]) - len(self.layers) < self.spec.num_mtp_layers
        return is_mtp or bool(self.architecture.unused.fullmatch(tensor))

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.ops = loader.ops
        self._rotaries = {rope: Rotary(rope, loader.ops.device) for rope, _ in self._kinds}

    def new_caches(self, num_pages: int, num_bounded_pages: int | None = None, max_drafts: int = 0) -> list[Cache]:
        counts = {False: num_pages, True: num_bounded_pages or num_pages}
        return [it.attention.new_cache(counts[it.attention.is_bounded], max_drafts) for it in self.layers]

    def cos_sin(self, positions: Tensor) -> dict[RopeSpec, Tensor]:
        return {rope: rotary.cos_sin(positions) for rope, rotary in self._rotaries.items()}

    def metadata(self, batch: ForwardBatch, cos_sin: Mapping[RopeSpec, Tensor]) -> list[AttentionMetadata]:
        """Each layer's. It is made of the arguments' own tensors, so that a graph sees what is copied into those."""
        if len(self.layers) in self.aux_layers:
            batch = replace(batch, outputs=None)
        each_kind = [_metadata(batch, cos_sin[rope], is_bounded) for rope, is_bounded in self._kinds]
        for_all_tokens = [replace(it, outputs=None) if it.outputs else it for it in each_kind]
        *earlier, last = self._kind_of_layer
        return [*(for_all_tokens[kind] for kind in earlier), each_kind[last]]

    def forward(self, batch: ForwardBatch, caches: list[Cache]) -> ModelOutput:
        """Cache every token, and return the final hidden states of those that the batch asks for."""
        residual = self.embedding(batch.token_ids)
        if batch.media is not None:
            residual.index_copy_(0, batch.media.rows, batch.media.embeddings)
        output = self.run_layers(residual, self.metadata(batch, self.cos_sin(batch.positions)), caches)
        if batch.outputs and len(self.layers) in self.aux_layers:  # the last layer has then run for every token
            return replace(output, hidden_states=output.hidden_states.index_select(0, batch.outputs.rows))
        return output

    def run_layers(self, residual: Tensor, metadata: list[AttentionMetadata], caches: list[Cache]) -> ModelOutput:
        hidden_states, aux = None, []
        for number, (layer, own_metadata, cache) in enumerate(zip(self.layers, metadata, caches, strict=True)):
            for _ in range(self.aux_layers.count(number)):
                aux.append(self.ops.clone(residual))
                self.norm(aux[-1], hidden_states)  # for its addition alone
            hidden_states, residual = layer.forward(hidden_states, residual, own_metadata, cache)
        final = self.norm(residual, hidden_states)
        return ModelOutput(final, (*aux, final) if len(self.layers) in self.aux_layers else tuple(aux))

    def accept_drafts(self, batch: ForwardBatch, caches: list[Cache]) -> None:
        """Advance the recurrent states over these draft tokens of the last step."""
        metadata = self.metadata(batch, self.cos_sin(batch.positions))
        for layer, own_metadata, cache in zip(self.layers, metadata, caches, strict=True):
            layer.attention.accept_drafts(batch.positions, own_metadata, cache)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.embedding.logits(hidden_states)


def _metadata(batch: ForwardBatch, cos_sin: Tensor, is_bounded: bool) -> AttentionMetadata:
    if not is_bounded:
        return AttentionMetadata(TokenPlacement(batch.slots, cos_sin), batch.attention, batch.outputs)
    own = batch.bounded or BoundedBatch(batch.slots, batch.attention, torch.zeros_like(batch.attention.seq_lens))
    outputs = batch.outputs and OutputRows(
        batch.outputs.rows, replace(batch.outputs.attention, block_tables=own.attention.block_tables)
    )
    return AttentionMetadata(TokenPlacement(own.slots, cos_sin), own.attention, outputs, own.num_drafts)
