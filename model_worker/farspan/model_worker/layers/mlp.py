"""The gated MLP."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from farspan.kernels.formats.matrix import Weight, WeightFormat, format_of
from farspan.kernels.interface import Ops, PackedExperts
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
)
from farspan.model_worker.layers.sharding import Shard, Split

GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")


class Mlp(Layer):
    """`down(activation(gate(x), up(x)))`. A rank has some hidden units, and the next norm adds their results."""

    def __init__(self, name: str, hidden_size: int, width: int, activation: Activation, shard: Shard) -> None:
        units = shard.split_width(width, "the MLP's")
        self._matrices = gated_tensors(name, GATE_UP_DOWN, hidden_size, units, pack=name, stack=name)
        self._hidden_size, self._width, self._activation = hidden_size, len(units.own), activation

    def tensors(self) -> TensorTable:
        return self._matrices

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        yield ExpertsShape(1, self._hidden_size, self._width, self._activation, *stack_formats(self._matrices, formats))

    def cost(self) -> Cost:
        size = 3 * self._hidden_size * self._width
        return Cost(multiplications=size, weights=size)

    def load(self, loader: Loader) -> None:
        self._ops, self._all_reduce = loader.ops, loader.all_reduce
        self.weights = pack_stack(loader.ops, [[loader.read(name) for name in self._matrices]], 1)

    def __call__(self, x: Tensor) -> Tensor:
        return self._all_reduce(self._ops.mlp(x, self.weights, self._activation))


def gated_tensors(
    name: str, parts: Sequence[str], hidden_size: int, units: Split, pack: str, stack: str
) -> TensorTable:
    """The gate, up and down matrices of one MLP, which the checkpoint calls `parts`."""
    wide = TensorEntry((units.whole, hidden_size), pack=pack, stack=f"{stack}.gate_up", slice=TensorSlice(0, units.own))
    tall = TensorEntry((hidden_size, units.whole), pack=pack, stack=f"{stack}.down", slice=TensorSlice(1, units.own))
    return {f"{name}.{part}.weight": entry for part, entry in zip(parts, (wide, wide, tall), strict=True)}


def stack_formats(table: TensorTable, formats: Formats) -> tuple[WeightFormat | None, WeightFormat | None]:
    """Of gate and up, and of down, for a table of MLPs."""
    return formats.get(next(iter(table))), formats.get(next(reversed(table)))


def pack_stack(ops: Ops, mlps: Iterable[Sequence[Weight]], count: int) -> PackedExperts:
    """Pack `count` MLPs, each a gate, an up and a down matrix, holding one at a time."""
    stack = None
    for index, (gate, up, down) in enumerate(mlps):
        stack = stack or ops.new_experts(count, gate.shape[1], gate.shape[0], format_of(gate), format_of(down))
        ops.set_expert(stack, index, gate, up, down)
    assert stack is not None
    return stack
