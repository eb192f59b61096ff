"""Builds a decoder, handing one tensor at a time to the back end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from farspan.kernels.formats import mxfp8
from farspan.kernels.formats.mxfp8 import Mxfp8Matrix, Weight
from farspan.kernels.interface import Ops, PackedExperts
from farspan.kernels.specs import AttentionSpec, HeadNorms
from farspan.model_worker.layers.moe import HeldExperts, stack_places
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.models.decoder import Attention, Decoder, Layer, Mlp, Moe
from farspan.model_worker.models.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec

ReadWeight = Callable[[str], Weight]
_GateUpDown = Sequence[Weight]


def load_decoder(spec: ModelSpec, ops: Ops, read: ReadWeight) -> Decoder:
    """`read` is called once for each name in the model's tensor table, and gives one format for each pack."""
    names = spec.names
    embedding = ops.pack_linear(read(names.embedding), ops.dtype)
    layers = tuple(
        _LayerLoader(spec, ops, read, names.layer.format(number)).load(layer)
        for number, layer in enumerate(spec.layers)
    )
    final_norm = _norm_weight(read(names.final_norm), spec, ops) * spec.logit_scale
    head = embedding if spec.tied_embeddings else ops.pack_linear(read(names.head))
    return Decoder(ops, spec, Rotary(spec.rope, ops.device), embedding, layers, final_norm, head)


def _norm_weight(stored: Weight, spec: ModelSpec, ops: Ops) -> Tensor:
    return _float32(stored, ops) + spec.norm_offset


def _float32(stored: Weight, ops: Ops) -> Tensor:
    assert isinstance(stored, Tensor)
    return stored.to(ops.device, torch.float32, copy=True)


class _LayerLoader:
    def __init__(self, spec: ModelSpec, ops: Ops, read: ReadWeight, prefix: str) -> None:
        self._spec = spec
        self._names = spec.names
        self._ops = ops
        self._read: ReadWeight = lambda name: read(prefix + name)

    def load(self, layer: LayerSpec) -> Layer:
        return Layer(
            self._norm(self._names.attention_norm),
            self._attention(layer.attention),
            self._norm(self._names.mlp_norm),
            self._mlp(self._names.mlp, layer.mlp.width) if isinstance(layer.mlp, MlpSpec) else self._moe(layer.mlp),
        )

    def _norm(self, name: str) -> Tensor:
        return _norm_weight(self._read(name), self._spec, self._ops)

    def _attention(self, spec: AttentionSpec) -> Attention:
        parts = self._names.projections[: len(spec.projection_widths)]
        projection = self._ops.pack_linear(_concatenate([self._read(name) for name in parts]))
        norms = None
        if self._spec.head_norms:
            norms = HeadNorms(self._spec.norm_eps, *map(self._norm, self._names.head_norms[: 4 if spec.indexer else 2]))
        return Attention(self._ops, spec, projection, norms, self._ops.pack_linear(self._read(self._names.output)))

    def _mlp(self, names: tuple[str, ...], width: int) -> Mlp:
        return Mlp(self._ops, self._stack([[self._read(name) for name in names]], 1, width), self._spec.activation)

    def _moe(self, spec: MoeSpec) -> Moe | HeldExperts:
        router = self._ops.pack_linear(self._read(self._names.router), torch.float32)
        bias = None
        if self._names.router_bias:
            bias = _float32(self._read(self._names.router_bias), self._ops)
        experts = self._stack(self._experts(spec), spec.num_stored, spec.width)
        moe = Moe(self._ops, router, bias, spec.routing, experts, self._spec.activation)
        if spec.held is None:
            return moe
        shared = self._mlp(self._names.shared_expert, spec.shared_width) if spec.shared_width else None
        return HeldExperts(moe, stack_places(spec.num_routed, spec.held, self._ops.device), shared)

    def _experts(self, spec: MoeSpec) -> Iterator[_GateUpDown]:
        width, hidden = spec.width, self._spec.hidden_size
        if self._names.stacked_experts:
            gate_up, down = (_all_rows(self._read(name)) for name in self._names.stacked_experts)
            for index in range(len(spec.routed_ids)):
                gate, up = (gate_up.narrow(0, half * width, width) for half in (2 * index, 2 * index + 1))
                yield gate, up, down.narrow(0, index * hidden, hidden)
        else:
            for expert in spec.routed_ids:
                yield [self._read(name.format(expert)) for name in self._names.expert]
        if spec.routing.num_shared:
            # A gated MLP is a sum over its hidden units, and a unit with no weights adds nothing.
            gate, up, down = map(self._read, self._names.shared_expert)
            for start in range(0, spec.shared_width, width):
                yield _piece(gate, 0, start, width), _piece(up, 0, start, width), _piece(down, 1, start, width)

    def _stack(self, mlps: Iterable[_GateUpDown], count: int, width: int) -> PackedExperts:
        stack = None
        for index, (gate, up, down) in enumerate(mlps):
            stack = stack or self._ops.new_experts(count, self._spec.hidden_size, width, isinstance(gate, Mxfp8Matrix))
            self._ops.set_expert(stack, index, gate, up, down)
        assert stack is not None
        return stack


def _all_rows(stack: Weight) -> Weight:
    return stack.flatten(0, -2) if isinstance(stack, Tensor) else stack


def _concatenate(parts: Sequence[Any], dim: int = 0) -> Weight:
    """Of tensors or of MXFP8 matrices."""
    return torch.cat(list(parts), dim) if isinstance(parts[0], Tensor) else mxfp8.concatenate(parts, dim)


def _piece(matrix: Weight, dim: int, start: int, length: int) -> Weight:
    """Filled with zeros past the matrix's end."""
    piece = matrix.narrow(dim, start, min(length, matrix.shape[dim] - start))
    rows, inputs = (length - size if axis == dim else size for axis, size in enumerate(piece.shape))
    if isinstance(piece, Tensor):
        return _concatenate([piece, piece.new_zeros(rows, inputs)], dim)
    return _concatenate([piece, mxfp8.zeros(rows, inputs, piece.codes.device)], dim) if rows * inputs else piece
