"""Builds a decoder, handing one tensor at a time to the back end."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from farspan.kernels.interface import Ops, PackedExperts
from farspan.kernels.specs import AttentionSpec, HeadNorms
from farspan.model_worker.models.decoder import Attention, Decoder, Layer, Mlp, Moe
from farspan.model_worker.models.rotary import Rotary
from farspan.model_worker.models.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec

ReadTensor = Callable[[str], Tensor]
_GateUpDown = Iterable[Tensor]


def load_decoder(spec: ModelSpec, ops: Ops, read: ReadTensor) -> Decoder:
    """`read` is called once for each name in the model's tensor table."""
    names = spec.names
    embedding = ops.pack_linear(read(names.embedding))
    layers = tuple(
        _LayerLoader(spec, ops, read, names.layer.format(number)).load(layer)
        for number, layer in enumerate(spec.layers)
    )
    final_norm = _norm_weight(read(names.final_norm), spec, ops) * spec.logit_scale
    head = embedding if spec.tied_embeddings else ops.pack_linear(read(names.head))
    return Decoder(ops, spec, Rotary(spec.rope, ops.device), embedding, layers, final_norm, head)


def _norm_weight(stored: Tensor, spec: ModelSpec, ops: Ops) -> Tensor:
    return stored.to(ops.device, torch.float32) + spec.norm_offset


class _LayerLoader:
    def __init__(self, spec: ModelSpec, ops: Ops, read: ReadTensor, prefix: str) -> None:
        self._spec = spec
        self._names = spec.names
        self._ops = ops
        self._read: ReadTensor = lambda name: read(prefix + name)

    def load(self, layer: LayerSpec) -> Layer:
        return Layer(
            self._norm(self._names.attention_norm),
            self._attention(layer.attention),
            self._norm(self._names.mlp_norm),
            self._mlp(layer.mlp) if isinstance(layer.mlp, MlpSpec) else self._moe(layer.mlp),
        )

    def _norm(self, name: str) -> Tensor:
        return _norm_weight(self._read(name), self._spec, self._ops)

    def _attention(self, spec: AttentionSpec) -> Attention:
        parts = self._names.projections[: len(spec.projection_widths)]
        projection = self._ops.pack_linear(torch.cat([self._read(name) for name in parts]))
        norms = None
        if self._spec.head_norms:
            norms = HeadNorms(self._spec.norm_eps, *map(self._norm, self._names.head_norms[: 4 if spec.indexer else 2]))
        return Attention(self._ops, spec, projection, norms, self._ops.pack_linear(self._read(self._names.output)))

    def _mlp(self, spec: MlpSpec) -> Mlp:
        return Mlp(self._ops, self._stack([map(self._read, self._names.mlp)], 1, spec.width), self._spec.activation)

    def _moe(self, spec: MoeSpec) -> Moe:
        router = self._ops.pack_linear(self._read(self._names.router), torch.float32)
        bias = None
        if self._names.router_bias:
            bias = self._read(self._names.router_bias).to(self._ops.device, torch.float32, copy=True)
        experts = self._stack(self._experts(spec), spec.num_stored, spec.width)
        return Moe(self._ops, router, bias, spec.routing, experts, self._spec.activation)

    def _experts(self, spec: MoeSpec) -> Iterator[_GateUpDown]:
        if self._names.stacked_experts:
            gate_up, down = map(self._read, self._names.stacked_experts)
            yield from zip(gate_up[:, : spec.width], gate_up[:, spec.width :], down, strict=True)
        else:
            for expert in range(spec.num_routed):
                yield [self._read(name.format(expert)) for name in self._names.expert]
        if spec.shared_width:
            # A gated MLP is a sum over its hidden units, and a unit with no weights adds nothing.
            gate, up, down = map(self._read, self._names.shared_expert)
            filler = -spec.shared_width % spec.width
            gates, ups = (pad(rows, (0, 0, 0, filler)).split(spec.width) for rows in (gate, up))
            yield from zip(gates, ups, pad(down, (0, filler)).split(spec.width, dim=1), strict=True)

    def _stack(self, mlps: Iterable[_GateUpDown], count: int, width: int) -> PackedExperts:
        stack = self._ops.new_experts(count, self._spec.hidden_size, width)
        for index, (gate, up, down) in enumerate(mlps):
            self._ops.set_expert(stack, index, gate, up, down.contiguous())
        return stack
