"""Multi-token prediction: drafting with the MTP head that a checkpoint has beside its model."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from farspan.common.errors import StartupError
from farspan.kernels.specs import TokenPlacement
from farspan.model_worker.layers.base import Loader, TensorEntry, TensorTable
from farspan.model_worker.layers.batch import AttentionMetadata, ForwardBatch
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.linear import Linear
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.layers.sharding import WHOLE, Shard
from farspan.model_worker.loading.shard_reader import ShardReader
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.speculation.draft_model import DraftModel, LoadedTarget
from farspan.model_worker.speculation.model_drafter import ModelDrafter, SpeculativeExecutor


class MtpHead(DraftModel):
    """One more decoder layer, with full attention. It reads the model's final hidden state and the next token.

    It is sharded as the model is, except that every rank has all of `fc`, and uses the model's embedding and head.
    """

    def __init__(self, target: CausalLM, shard: Shard) -> None:
        family, spec = target.architecture, target.spec
        name, self.hidden_size, self._rope = family.mtp_head, spec.hidden_size, spec.rope
        norm = partial(RMSNorm, width=spec.hidden_size, eps=spec.norm_eps, offset=family.norm_offset)
        self.embedding_norm, self.state_norm = norm(f"{name}.pre_fc_norm_embedding"), norm(f"{name}.pre_fc_norm_hidden")
        self.fc = Linear({f"{name}.fc.weight": TensorEntry((spec.hidden_size, 2 * spec.hidden_size))})
        self.layer = family.layer(f"{name}.layers.0", spec, replace(spec.layers[-1], delta_rule=None), shard)
        self.final_norm = norm(f"{name}.norm")
        self._head_weights = spec.vocab_size * spec.hidden_size

    @property
    def weights_per_token(self) -> int:
        cost = self.cost()
        return cost.weights + cost.routed_weights_per_token + self._head_weights

    def load_beside(self, target: CausalLM, loader: Loader) -> None:
        self.load(loader)
        self.ops, self._rotary = loader.ops, Rotary(self._rope, loader.ops.device)
        self._embed, self._logits = target.embedding.__call__, target.logits

    def new_cache(self, num_pages: int) -> Cache:
        return self.layer.attention.new_cache(num_pages)

    def fuse(self, aux: tuple[Tensor, ...]) -> Tensor:
        return aux[0].to(torch.float32, copy=True)

    def forward(self, batch: ForwardBatch, states: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
        placement = TokenPlacement(batch.slots, self._rotary.cos_sin(batch.positions))
        joined = torch.cat([self.embedding_norm(self._embed(batch.token_ids)), self.state_norm(states)], dim=1)
        metadata = AttentionMetadata(placement, batch.attention, batch.outputs)
        hidden_states, residual = self.layer.forward(None, self.fc(joined, torch.float32), metadata, cache)
        final = self.final_norm(residual, hidden_states)
        return final, final.to(torch.float32, copy=True)

    def logits(self, final: Tensor) -> Tensor:
        return self._logits(final)


class Mtp:
    """The `Method` of a checkpoint's own MTP head, which is kept unquantized."""

    def __init__(self, target: CausalLM) -> None:
        if target.architecture.mtp_head is None:
            raise StartupError(
                f'--speculative-config cannot use "mtp" with {target.spec.architecture}: it needs a Qwen hybrid model'
            )
        self._target, self._fingerprint = target, ""
        self.aux_layers = (len(target.layers),)

    def tensors_in_target(self) -> TensorTable:
        return self.build(WHOLE).tensors()

    def build(self, shard: Shard) -> MtpHead:
        return MtpHead(self._target, replace(shard, expert_parallel=shard.expert_parallel and shard.size > 1))

    def load(self, model: DraftModel | None, target: LoadedTarget) -> None:
        assert isinstance(model, MtpHead)
        with ShardReader(target.source, model.tensors(), target.loader.ops) as reader:
            model.load_beside(target.model, Loader(target.loader.ops, reader.read, target.loader.collectives))
        self._fingerprint = reader.fingerprint()

    def identity(self) -> str:
        return self._fingerprint

    def new_drafter(self, executor: SpeculativeExecutor, sampler: Sampler) -> ModelDrafter:
        return ModelDrafter(executor, sampler)
