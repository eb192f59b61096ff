"""The draft's forward pass, on the same ops as the target's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.interface import Ops, PackedLinear
from farspan.kernels.specs import LayerCache, TokenPlacement
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.models.decoder import Attention, ForwardBatch, Mlp
from farspan.model_worker.speculation.eagle3.spec import DraftSpec


@dataclass(frozen=True, slots=True)
class DraftModel:
    """Its entry for a position is made from the state there and the token that follows. It predicts the one after."""

    ops: Ops
    spec: DraftSpec
    identity: str  # a digest of the spec and the weights
    rotary: Rotary
    embedding: PackedLinear
    tap_norms: tuple[Tensor, ...]  # with `fc_norm`
    joint_norm: Tensor | None  # with `norm_before_fc`
    fc: PackedLinear
    embedding_norm: Tensor
    state_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Mlp
    final_norm: Tensor
    head: PackedLinear
    target_ids: Tensor | None  # [draft vocabulary] int64; None if it is the target's

    def fuse(self, taps: tuple[Tensor, ...]) -> Tensor:
        """The draft's float32 state for each position, from the target's."""
        norm, eps = self.ops.rms_norm, self.spec.norm_eps
        if self.joint_norm is not None:
            taps = norm(torch.cat(taps, dim=1), self.joint_norm, eps).chunk(len(taps), dim=1)
        if self.tap_norms:
            taps = tuple(norm(tap.float().contiguous(), it, eps) for tap, it in zip(taps, self.tap_norms, strict=True))
        return self.ops.linear(torch.cat(taps, dim=1).to(self.ops.activation_dtype), self.fc, torch.float32)

    def forward(self, batch: ForwardBatch, states: Tensor, cache: LayerCache) -> tuple[Tensor, Tensor]:
        """Cache every entry, using up `states`. For the outputs, return the head's input and the next state."""
        norm, eps = self.ops.rms_norm, self.spec.norm_eps
        normed = norm(states, self.state_norm, eps)
        x = torch.cat([norm(self.ops.embed(batch.token_ids, self.embedding), self.embedding_norm, eps), normed], dim=1)
        queries, _ = self.attention.project(x, TokenPlacement(batch.slots, self.rotary.cos_sin(batch.positions)), cache)
        residual, attention = normed.float() if self.spec.norm_before_residual else states, batch.attention
        if batch.outputs is not None:
            rows, attention = batch.outputs.rows, batch.outputs.attention
            if len(rows) == 0:
                return normed[:0], states[:0]
            residual, queries = residual.index_select(0, rows), queries.index_select(0, rows)
        branch = self.mlp(norm(residual, self.mlp_norm, eps, self.attention.attend(queries, None, attention, cache)))
        final = norm(residual, self.final_norm, eps, branch)
        return final, final.to(torch.float32, copy=True) if self.spec.norm_output else residual

    def logits(self, final: Tensor) -> Tensor:
        """[rows, draft vocabulary] float32."""
        return self.ops.linear(final, self.head, torch.float32)
