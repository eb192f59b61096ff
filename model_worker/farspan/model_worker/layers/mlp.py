"""The gated MLP."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import Weight, WeightFormat, format_of
from farspan.kernels.interface import ExpertBiases, Ops, PackedExperts
from farspan.kernels.shapes import ExpertsShape, Shape
from farspan.kernels.specs import Activation
from farspan.model_worker.layers.base import (
    UNQUANTIZED,
    Cost,
    Formats,
    Layer,
    Loader,
    TensorEntry,
    TensorSlice,
    TensorTable,
    vector,
)
from farspan.model_worker.layers.sharding import Shard, Split

GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")


class Mlp(Layer):
    """`down(activation(gate(x), up(x)))`. A rank has some hidden units, and the next norm adds their results."""

    def __init__(
        self, name: str, hidden_size: int, width: int, activation: Activation, shard: Shard, has_biases: bool = False
    ) -> None:
        units = shard.split_width(width, "the MLP's")
        self._matrices = gated_tensors(name, GATE_UP_DOWN, hidden_size, units, pack=name, stack=name)
        self._biases = [gated_biases(name, GATE_UP_DOWN, hidden_size, units)] if has_biases else []
        self._hidden_size, self._width, self._activation = hidden_size, len(units.own), activation

    def tensors(self) -> TensorTable:
        return merged([*self._biases, self._matrices])

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        forms = stack_formats(self._matrices, formats)
        yield ExpertsShape(1, self._hidden_size, self._width, self._activation, *forms, has_biases=bool(self._biases))

    def cost(self) -> Cost:
        size = 3 * self._hidden_size * self._width
        return Cost(multiplications=size, weights=size)

    def load(self, loader: Loader) -> None:
        self._ops, self._all_reduce = loader.ops, loader.all_reduce
        biases = read_biases(loader, self._biases, self._hidden_size)
        self.weights = pack_stack(loader.ops, [[loader.read(name) for name in self._matrices]], 1, biases)

    def __call__(self, x: Tensor) -> Tensor:
        return self._all_reduce(self._ops.mlp(x, self.weights, self._activation))


def gated_tensors(
    name: str, parts: Sequence[str], hidden_size: int, units: Split, pack: str, stack: str
) -> TensorTable:
    """The gate, up and down matrices of one MLP, which the checkpoint calls `parts`."""
    wide = TensorEntry((units.whole, hidden_size), pack=pack, stack=f"{stack}.gate_up", slice=TensorSlice(0, units.own))
    tall = TensorEntry((hidden_size, units.whole), pack=pack, stack=f"{stack}.down", slice=TensorSlice(1, units.own))
    return {f"{name}.{part}.weight": entry for part, entry in zip(parts, (wide, wide, tall), strict=True)}


def gated_biases(name: str, parts: Sequence[str], hidden_size: int, units: Split) -> TensorTable:
    """Their biases. Only the first of the ranks that share the units has down's."""
    gate, up, down = (f"{name}.{part}.bias" for part in parts)
    table = {gate: vector(units), up: vector(units)}
    return table | {down: vector(Split.unsplit(hidden_size))} if units.is_first else table


def read_biases(loader: Loader, mlps: Sequence[TensorTable], hidden_size: int) -> ExpertBiases | None:
    """Stack those of several MLPs, each from `gated_biases`."""
    if not mlps:
        return None
    rows = [[loader.read_float32(name) for name in table] for table in mlps]
    gate, up, *down = map(torch.stack, zip(*rows, strict=True))
    return ExpertBiases(gate, up, down[0] if down else gate.new_zeros(len(mlps), hidden_size))


def merged(tables: Iterable[TensorTable]) -> TensorTable:
    return {name: entry for table in tables for name, entry in table.items()}


def stack_formats(table: TensorTable, formats: Formats) -> tuple[WeightFormat | None, WeightFormat | None]:
    """Of gate and up, and of down, for a table of MLPs."""
    return formats.get(next(iter(table))), formats.get(next(reversed(table)))


def pack_stack(
    ops: Ops, mlps: Iterable[Sequence[Weight]], count: int, biases: ExpertBiases | None = None
) -> PackedExperts:
    """Pack `count` MLPs, each a gate, an up and a down matrix, holding one at a time."""
    stack = None
    for index, (gate, up, down) in enumerate(mlps):
        stack = stack or ops.new_experts(count, gate.shape[1], gate.shape[0], format_of(gate), format_of(down), biases)
        ops.set_expert(stack, index, gate, up, down)
    assert stack is not None
    return stack
