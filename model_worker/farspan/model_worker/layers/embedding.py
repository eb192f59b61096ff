"""Layers that hold a share of their weights, and add their results across the ranks.

The residual stream is whole, and the same to the bit, on every rank. So all of them choose the same experts.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from farspan.kernels.specs import AttentionBatch, LayerCache
from farspan.model_worker.distributed.collectives import Collectives
from farspan.model_worker.models.decoder import Attention, Decoder


@dataclass(frozen=True)
class ShardedAttention(Attention):
    collectives: Collectives

    def attend(self, queries: Tensor, index_queries: Tensor | None, batch: AttentionBatch, cache: LayerCache) -> Tensor:
        return self.collectives.sum(super().attend(queries, index_queries, batch, cache))


@dataclass(frozen=True, slots=True)
class ShardedMlp:
    share: Callable[[Tensor], Tensor]
    collectives: Collectives

    def __call__(self, x: Tensor) -> Tensor:
        return self.collectives.sum(self.share(x))


@dataclass(frozen=True, kw_only=True)
class ShardedDecoder(Decoder):
    """`spec` has this rank's heads and widths, and the whole vocabulary. Every rank must make the same calls."""

    collectives: Collectives

    def embed(self, token_ids: Tensor) -> Tensor:
        count = self.embedding.out_features
        own_ids = token_ids - self.collectives.rank * count
        nearest = own_ids.clamp(0, count - 1)
        return self.collectives.sum(super().embed(nearest).masked_fill_((nearest != own_ids)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        """Only the leader gets them all. A follower gets its own columns."""
        own = super().logits(hidden)
        parts = self.collectives.gather_on_leader(own)
        real = [part[:, : max(0, self.spec.vocab_size - rank * own.shape[1])] for rank, part in enumerate(parts)]
        return torch.cat(real, dim=1) if parts else own


def join_shares(share: Decoder, vocab_size: int, collectives: Collectives) -> Decoder:
    """From the decoder of one rank's share, one that computes the whole model together with the other ranks'."""
    layers = tuple(
        replace(
            layer,
            attention=ShardedAttention(**_values(layer.attention), collectives=collectives),
            mlp=ShardedMlp(layer.mlp, collectives),
        )
        for layer in share.layers
    )
    whole = replace(share, spec=replace(share.spec, vocab_size=vocab_size), layers=layers)
    return ShardedDecoder(**_values(whole), collectives=collectives)


def _values(record: Attention | Decoder) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}
