"""The pre-norm decoder that every architecture runs on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.interface import Ops, PackedExperts, PackedLinear
from farspan.kernels.specs import (
    Activation,
    AttentionBatch,
    AttentionSpec,
    HeadNorms,
    LayerCache,
    Routing,
    TokenPlacement,
)
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class OutputRows:
    """The tokens whose hidden states are wanted. They are the last ones of their sequences."""

    rows: Tensor  # [outputs] int64, ascending
    attention: AttentionBatch  # the same sequences, with only those tokens as queries


@dataclass(frozen=True, slots=True)
class MediaRows:
    """The tokens whose embeddings come from the vision tower."""

    rows: Tensor  # [count] int64
    embeddings: Tensor  # [count, hidden] float32


@dataclass(frozen=True, slots=True)
class Hidden:
    final: Tensor  # [outputs, hidden], normed
    taps: tuple[Tensor, ...] = ()  # [tokens, hidden] float32: the residual stream entering each tapped layer


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    token_ids: Tensor  # [tokens] int64
    positions: Tensor  # [tokens] int64
    slots: Tensor  # [tokens] int64, as in `TokenPlacement`
    attention: AttentionBatch
    outputs: OutputRows | None = None  # None asks for every token
    media: MediaRows | None = None


class SparseOps(Protocol):
    """The part of `Ops` that touches a sparse layer's cache."""

    def new_cache(self, spec: AttentionSpec, num_pages: int) -> LayerCache: ...

    def rope_and_cache(
        self,
        projected: Tensor,
        spec: AttentionSpec,
        norms: HeadNorms | None,
        placement: TokenPlacement,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor | None]: ...

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor: ...

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Attention:
    ops: Ops
    spec: AttentionSpec
    projection: PackedLinear  # q, k and v, then the indexer's q and k
    norms: HeadNorms | None
    output: PackedLinear
    pager: SparseOps | None = field(default=None, kw_only=True)  # stands in for `ops` where the cache is offloaded

    @property
    def cache_ops(self) -> SparseOps:
        return self.pager or self.ops

    def project(self, x: Tensor, placement: TokenPlacement, cache: LayerCache) -> tuple[Tensor, Tensor | None]:
        """Cache the tokens' keys and values; return their queries and index queries."""
        projected = self.ops.linear(x, self.projection)
        return self.cache_ops.rope_and_cache(projected, self.spec, self.norms, placement, cache)

    def attend(self, queries: Tensor, index_queries: Tensor | None, batch: AttentionBatch, cache: LayerCache) -> Tensor:
        if index_queries is None:
            mixed = self.ops.attention(queries, self.spec, batch, cache)
        else:
            blocks = self.cache_ops.select_blocks(index_queries, self.spec, batch, cache)
            mixed = self.cache_ops.sparse_attention(queries, blocks, self.spec, batch, cache)
        return self.ops.linear(mixed, self.output)


@dataclass(frozen=True, slots=True)
class Mlp:
    ops: Ops
    weights: PackedExperts
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.mlp(x, self.weights, self.activation)


@dataclass(frozen=True, slots=True)
class Moe:
    ops: Ops
    router: PackedLinear
    bias: Tensor | None
    routing: Routing
    experts: PackedExperts
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        expert_ids, expert_weights = self.ops.route(x, self.router, self.bias, self.routing)
        return self.ops.moe(x, self.experts, expert_ids, expert_weights, self.activation)


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Decoder:
    ops: Ops
    spec: ModelSpec
    rotary: Rotary
    embedding: PackedLinear
    layers: tuple[Layer, ...]
    final_norm: Tensor  # times the logit scale
    head: PackedLinear
    tapped_layers: tuple[int, ...] = ()  # ascending

    def new_caches(self, num_pages: int) -> list[LayerCache]:
        return [layer.attention.cache_ops.new_cache(layer.attention.spec, num_pages) for layer in self.layers]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.ops.embed(token_ids, self.embedding, self.spec.embedding_scale)

    def forward(self, batch: ForwardBatch, caches: list[LayerCache]) -> Hidden:
        """Cache every token, and return the final hidden states of those that the batch asks for."""
        placement = TokenPlacement(batch.slots, self.rotary.cos_sin(batch.positions))
        residual = self.embed(batch.token_ids)
        if batch.media is not None:
            residual.index_copy_(0, batch.media.rows, batch.media.embeddings)
        return self.run_layers(residual, placement, batch.attention, caches, batch.outputs)

    def run_layers(
        self,
        residual: Tensor,
        placement: TokenPlacement,
        attention: AttentionBatch,
        caches: list[LayerCache],
        outputs: OutputRows | None = None,
        copy: Callable[[Tensor], Tensor] = Tensor.clone,
    ) -> Hidden:
        """Without `outputs` this calls only ops and `copy`, so that it can be recorded."""
        norm, eps, scale, branch = self.ops.rms_norm, self.spec.norm_eps, self.spec.branch_scale, None
        taps: tuple[Tensor, ...] = ()
        for number, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            x = norm(residual, layer.attention_norm, eps, branch, scale)
            if number in self.tapped_layers:
                taps += (copy(residual),) * self.tapped_layers.count(number)
            queries, index_queries = layer.attention.project(x, placement, cache)
            if outputs is not None and layer is self.layers[-1]:
                # Later tokens need only this layer's keys and values, so the rest of it runs for the outputs alone.
                rows, attention = outputs.rows, outputs.attention
                if len(rows) == 0:
                    return Hidden(x[:0], taps)
                residual, queries = residual.index_select(0, rows), queries.index_select(0, rows)
                index_queries = None if index_queries is None else index_queries.index_select(0, rows)
            branch = layer.attention.attend(queries, index_queries, attention, cache)
            branch = layer.mlp(norm(residual, layer.mlp_norm, eps, branch, scale))
        return Hidden(norm(residual, self.final_norm, eps, branch, scale), taps)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] float32."""
        return self.ops.linear(hidden, self.head, torch.float32)
