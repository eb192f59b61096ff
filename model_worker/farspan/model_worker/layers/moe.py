"""The mixture of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import QuantizedMatrix, Weight
from farspan.kernels.shapes import ElementwiseShape, ExpertsShape, Shape
from farspan.kernels.specs import NO_EXPERT, Activation, Routing
from farspan.model_worker.layers.base import (
    UNQUANTIZED,
    Cost,
    Formats,
    Layer,
    Loader,
    TensorEntry,
    TensorSlice,
    TensorTable,
)
from farspan.model_worker.layers.linear import concatenate
from farspan.model_worker.layers.mlp import (
    GATE_UP_DOWN,
    gated_biases,
    gated_tensors,
    merged,
    pack_stack,
    read_biases,
    stack_formats,
)
from farspan.model_worker.layers.router import Router
from farspan.model_worker.layers.sharding import Shard, Split

_SIGMOID_GATE = Routing(1, "sigmoid", normalize=False)


@dataclass(frozen=True, slots=True)
class MoeSpec:
    """A shared expert may run as `routing.num_shared` more experts, cut or padded to the routed ones' width."""

    width: int
    num_routed: int
    routing: Routing
    shared_width: int = 0
    has_router_bias: bool = False  # for the choice alone
    has_biases: bool = False  # on the router's logits and in the routed experts
    has_expert_scales: bool = False
    has_shared_gate: bool = False  # the shared expert's result is scaled by the sigmoid of one more logit


@dataclass(frozen=True, slots=True)
class MoeNames:
    """What a checkpoint calls the tensors, after the layer's own name.

    Experts that are stacked as `experts.gate_up_proj` and `experts.down_proj` are read under these names too.
    """

    router: str = "gate.weight"
    router_bias: str = "e_score_correction_bias"
    logit_bias: str = "router.bias"
    expert_scales: str = "router.per_expert_scale"
    expert_parts: Sequence[str] = GATE_UP_DOWN  # of `experts.N`
    shared_expert: str = "shared_experts"
    shared_gate: str = "shared_expert_gate.weight"
    stacked: tuple[str, str] | None = None  # in place of `experts`: [experts, gate then up, hidden], and the downs


class Moe(Layer):
    """Routes each token among the experts, and weighs their results. The next norm adds those of the ranks.

    A rank has a slice of every expert or, with expert parallelism, some experts whole. The shared expert is always
    sliced, since every token takes it and a rank that held it whole would be the slowest.
    """

    def __init__(
        self, name: str, names: MoeNames, hidden_size: int, spec: MoeSpec, activation: Activation, shard: Shard
    ) -> None:
        self._name, self._names, self._hidden_size = name, names, hidden_size
        self._spec, self._activation, self._is_expert_parallel = spec, activation, shard.expert_parallel
        self._experts = Split.unsplit(spec.num_routed)
        if shard.expert_parallel:
            self._experts = shard.split(spec.num_routed, f"the {spec.num_routed} experts")
        self._shared_units = shard.split_width(spec.shared_width, "the shared expert's")
        expert_shard = Shard(alignment=shard.alignment) if shard.expert_parallel else shard
        self._units = expert_shard.split_width(spec.width, "an expert's")
        self._total_experts = spec.num_routed if shard.expert_parallel else None
        vectors = zip(
            (names.logit_bias, names.router_bias, names.expert_scales),
            (spec.has_biases, spec.has_router_bias, spec.has_expert_scales),
            strict=True,
        )
        self.router = Router(
            f"{name}.{names.router}",
            spec.num_routed,
            hidden_size,
            *(f"{name}.{it}" if has else None for it, has in vectors),
        )
        self.shared_gate = Router(f"{name}.{names.shared_gate}", 1, hidden_size) if spec.has_shared_gate else None

    def tensors(self) -> TensorTable:
        return merged([super().tensors(), *self._bias_tensors(), self._shared_tensors(), self._routed_tensors()])

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        spec, hidden, routing = self._spec, self._hidden_size, self._routing_with(formats)
        yield self.router.shape(routing)
        count, slots = len(self._experts.own) + routing.num_shared, routing.top_k + routing.num_shared
        routed = stack_formats(self._routed_tensors(), formats)
        yield ExpertsShape(
            count, hidden, len(self._units.own), self._activation, *routed, slots, self._total_experts, spec.has_biases
        )
        if spec.shared_width and not routing.num_shared:
            shared = stack_formats(self._shared_tensors(), formats)
            yield ExpertsShape(
                1, hidden, len(self._shared_units.own), self._activation, *shared, int(spec.has_shared_gate)
            )
            yield ElementwiseShape("add", hidden)
        if self.shared_gate is not None:
            yield self.shared_gate.shape(_SIGMOID_GATE)

    def cost(self) -> Cost:
        expert, routing = 3 * self._hidden_size * self._spec.width, self._spec.routing
        return Cost(
            multiplications=expert * (routing.top_k + routing.num_shared),
            weights=expert * routing.num_shared,
            routed_weights=expert * self._spec.num_routed,
            routed_weights_per_token=expert * routing.top_k,
        )

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._ops, self._all_reduce = loader.ops, loader.all_reduce
        biases = read_biases(loader, self._bias_tensors(), self._hidden_size)
        shared = [loader.read(name) for name in self._shared_tensors()]
        self._routing, own = self._routing_with(loader.formats), self._experts.own
        mlps = chain(self._read_routed(loader), self._cut(shared))
        self.experts = pack_stack(loader.ops, mlps, len(own) + self._routing.num_shared, biases)
        self.shared_expert = pack_stack(loader.ops, [shared], 1) if shared and not self._routing.num_shared else None
        self.local_ids = None
        if self._is_expert_parallel:
            ids = [own.index(expert) if expert in own else NO_EXPERT for expert in range(self._experts.whole)]
            self.local_ids = torch.tensor(ids, dtype=torch.int32, device=loader.ops.device)

    def __call__(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        ops, activation = self._ops, self._activation
        ids, weights = self.router(x if router_input is None else router_input, self._routing)
        if self.local_ids is not None:
            ids = self.local_ids.index_select(0, ids.view(-1)).view_as(ids)
        out = ops.moe(x, self.experts, ids, weights, activation, total_experts=self._total_experts)
        if self.shared_expert is not None and self.shared_gate is not None:
            out = ops.add(out, ops.moe(x, self.shared_expert, *self.shared_gate(x, _SIGMOID_GATE), activation))
        elif self.shared_expert is not None:
            out = ops.add(out, ops.mlp(x, self.shared_expert, activation))
        return self._all_reduce(out)

    def _routing_with(self, formats: Formats) -> Routing:
        """The shared expert joins the routed ones' stack if it is sliced, stored and weighted as they are."""
        shared, routing = self._shared_tensors(), self._spec.routing
        is_alike = shared and stack_formats(shared, formats) == stack_formats(self._routed_tensors(), formats)
        stands_apart = self._is_expert_parallel or self._spec.has_shared_gate or self._spec.has_biases
        return routing if is_alike and not stands_apart else replace(routing, num_shared=0)

    def _bias_tensors(self) -> list[TensorTable]:
        experts, parts = self._experts.own if self._spec.has_biases else (), self._names.expert_parts
        return [gated_biases(f"{self._name}.experts.{it}", parts, self._hidden_size, self._units) for it in experts]

    def _routed_tensors(self) -> TensorTable:
        name, hidden, units, experts = self._name, self._hidden_size, self._units, self._experts
        if self._names.stacked is None:
            parts = self._names.expert_parts
            return merged(gated_tensors(f"{name}.experts.{it}", parts, hidden, units, name, name) for it in experts.own)
        slices = TensorSlice(1, units.own, groups=2), TensorSlice(2, units.own)
        if self._is_expert_parallel:
            slices = TensorSlice(0, experts.own), TensorSlice(0, experts.own)
        shapes = (experts.whole, 2 * units.whole, hidden), (experts.whole, hidden, units.whole)
        both = zip(self._names.stacked, shapes, slices, strict=True)
        return {f"{name}.{part}": TensorEntry(shape, pack=name, slice=cut) for part, shape, cut in both}

    def _shared_tensors(self) -> TensorTable:
        name, units = f"{self._name}.{self._names.shared_expert}", self._shared_units
        return gated_tensors(name, GATE_UP_DOWN, self._hidden_size, units, self._name, name) if units.whole else {}

    def _read_routed(self, loader: Loader) -> Iterator[Sequence[Weight]]:
        matrices = map(loader.read, self._routed_tensors())
        if self._names.stacked is None:
            yield from zip(matrices, matrices, matrices, strict=True)
            return
        gate_up, down = (stack.flatten(0, -2) if isinstance(stack, Tensor) else stack for stack in matrices)
        width, hidden = len(self._units.own), self._hidden_size
        for index in range(len(self._experts.own)):
            gate, up = (gate_up.narrow(0, half * width, width) for half in (2 * index, 2 * index + 1))
            yield gate, up, down.narrow(0, index * hidden, hidden)

    def _cut(self, shared: Sequence[Weight]) -> Iterator[Sequence[Weight]]:
        """The shared expert as experts of the routed width. An MLP is a sum over its units, so zeros add nothing."""
        width = len(self._units.own)
        for start in range(0, self._routing.num_shared * width, width):
            yield [_piece(matrix, dim, start, width) for matrix, dim in zip(shared, (0, 0, 1), strict=True)]


def _piece(matrix: Weight, dim: int, start: int, length: int) -> Weight:
    """Filled with zeros past the matrix's end."""
    start = min(start, matrix.shape[dim])
    piece = matrix.narrow(dim, start, min(length, matrix.shape[dim] - start))
    rest = [length - size if axis == dim else size for axis, size in enumerate(piece.shape)]
    if isinstance(piece, Tensor):
        return concatenate([piece, piece.new_zeros(rest)], dim)
    return (
        concatenate([piece, QuantizedMatrix.zero(piece.format, rest, piece.codes.device)], dim) if rest[dim] else piece
    )
