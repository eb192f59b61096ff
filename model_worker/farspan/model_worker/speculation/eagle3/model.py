"""The draft model, built from the same layers as its target."""

from functools import partial

import torch
from torch import Tensor

from farspan.kernels.specs import Activation, TokenPlacement
from farspan.model_worker.layers.base import Loader, TensorEntry
from farspan.model_worker.layers.batch import AttentionMetadata, ForwardBatch
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.context_parallel import attention_class
from farspan.model_worker.layers.embedding import VocabParallelEmbedding
from farspan.model_worker.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from farspan.model_worker.layers.mlp import Mlp
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.layers.sharding import WHOLE, Shard
from farspan.model_worker.speculation.draft_model import DraftModel
from farspan.model_worker.speculation.eagle3.spec import EMBEDDING, LAYER, OFFSETS, DraftSpec


class Eagle3Model(DraftModel):
    """An EAGLE3 draft: one Llama layer, which reads several of the target's hidden states.

    It is sharded as its target is, except that every rank has all of `fc`.
    """

    def __init__(self, spec: DraftSpec, shard: Shard = WHOLE) -> None:
        hidden, aux_width, norm = spec.hidden_size, spec.target_hidden_size, partial(RMSNorm, eps=spec.norm_eps)
        num_aux, self.spec, self.shard, self.hidden_size = len(spec.aux_layers), spec, shard, hidden
        # Their order decides the draft's identity, and so where KV blocks on disk are found.
        self.head = ColumnParallelLinear("lm_head", hidden, {"": shard.split_padded(spec.draft_vocab_size)})
        self.attention = attention_class(spec.attention, shard)(spec.attention, shard)
        self.qkv_proj = ColumnParallelLinear(f"{LAYER}self_attn.{{}}_proj", 2 * hidden, self.attention.projections)
        self.mlp = Mlp(f"{LAYER}mlp", hidden, spec.mlp_width, Activation(), shard)
        self.embedding = VocabParallelEmbedding("embed_tokens", "", spec.vocab_size, hidden, True, 1.0, shard)
        self.aux_norms = [norm(f"fc_norm.{number}", aux_width) for number in range(num_aux) if spec.fc_norm]
        self.joint_norm = norm("input_norm", num_aux * aux_width) if spec.norm_before_fc else None
        self.fc = Linear({"fc.weight": TensorEntry((hidden, num_aux * aux_width))})
        self.embedding_norm = norm(f"{LAYER}input_layernorm", hidden)
        self.state_norm = norm(f"{LAYER}hidden_norm", hidden)
        self.o_proj = RowParallelLinear(f"{LAYER}self_attn.o_proj", self.attention.output_channels, hidden)
        self.mlp_norm = norm(f"{LAYER}post_attention_layernorm", hidden)
        self.final_norm = norm("norm", hidden)

    @property
    def weights_per_token(self) -> int:
        return sum(entry.size for name, entry in self.tensors().items() if name != EMBEDDING)

    def describe(self) -> str:
        return repr(self.spec)

    def new_cache(self, num_pages: int) -> Cache:
        return self.attention.new_cache(num_pages)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """A checkpoint's tensors. It may lack the embedding and the head, and then the target's serve."""
        shapes, size = {name: entry.shape for name, entry in self.tensors().items()}, self.spec.draft_vocab_size
        return shapes | ({OFFSETS: (size,)} if size < self.spec.vocab_size else {})

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._collectives = loader.collectives
        self.ops, self.rotary = loader.ops, Rotary(self.spec.rope, loader.ops.device)

    def fuse(self, aux: tuple[Tensor, ...]) -> Tensor:
        if self.joint_norm is not None:
            aux = self.joint_norm(torch.cat(aux, dim=1)).chunk(len(aux), dim=1)
        if self.aux_norms:
            aux = tuple(norm(it.float().contiguous()) for it, norm in zip(aux, self.aux_norms, strict=True))
        return self.fc(torch.cat(aux, dim=1).to(self.ops.activation_dtype), torch.float32)

    def forward(self, batch: ForwardBatch, states: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
        placement = TokenPlacement(batch.slots, self.rotary.cos_sin(batch.positions))
        metadata, normed = AttentionMetadata(placement, batch.attention, batch.outputs), self.state_norm(states)
        x = torch.cat([self.embedding_norm(self.embedding(batch.token_ids)), normed], dim=1)
        hidden_states = self.o_proj(self.attention(self.qkv_proj(x), metadata, cache))
        residual = metadata.select_outputs(normed.float() if self.spec.norm_before_residual else states)
        final = self.final_norm(residual, self.mlp(self.mlp_norm(residual, hidden_states)))
        return final, final.to(torch.float32, copy=True) if self.spec.norm_output else residual

    def logits(self, final: Tensor) -> Tensor:
        own = self.head(final, torch.float32)
        return self._collectives.gather_columns(own, self.spec.draft_vocab_size) if self._collectives else own
