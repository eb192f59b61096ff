"""The base class of layers, and how a layer describes its tensors and its cost."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, field
from enum import Enum, auto
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor

from farspan.kernels.formats.matrix import Weight, WeightFormat
from farspan.kernels.interface import Ops
from farspan.kernels.shapes import Shape
from farspan.kv_store.cache_spec import AnyCacheSpec
from farspan.model_worker.distributed.collectives import Collectives
from farspan.model_worker.layers.sharding import Split


class Role(Enum):
    MATRIX = auto()
    EMBEDDING = auto()  # one that is not also the output head
    ROUTER = auto()
    BIAS = auto()
    NORM = auto()


@dataclass(frozen=True, slots=True)
class TensorSlice:
    """The part of a tensor that a rank loads. Indices past the tensor's end stand for zeros."""

    axis: int
    own: range
    groups: int = 1  # matrices that lie end to end along the axis; `own` is taken from each
    also: tuple[range, ...] = ()  # further runs, which follow `own`

    @property
    def length(self) -> int:
        return self.groups * sum(map(len, (self.own, *self.also)))


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """One tensor of a checkpoint."""

    shape: tuple[int, ...]  # as stored
    role: Role = Role.MATRIX
    pack: str = ""  # names its projections, MLP or mixture. --quantization applies to the matrices that have one
    stack: str = ""  # names the matrices that one kernel reads together, and that therefore need one format
    slice: TensorSlice | None = None
    offset: float = 0.0  # what the model adds to it, like `scale`: dummy weights make up for them
    scale: float = 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def own_shape(self) -> tuple[int, ...]:
        if (cut := self.slice) is None:
            return self.shape
        return *self.shape[: cut.axis], cut.length, *self.shape[cut.axis + 1 :]


def vector(elements: Split, role: Role = Role.BIAS) -> TensorEntry:
    """A bias or the like, of which a rank has some elements."""
    return TensorEntry((elements.whole,), role, slice=TensorSlice(0, elements.own))


TensorTable = dict[str, TensorEntry]

Formats = Mapping[str, WeightFormat]
"""The formats of the tensors that are quantized."""

UNQUANTIZED: Formats = MappingProxyType({})


@dataclass(frozen=True, slots=True)
class Cost:
    """The work of one token, from which the scheduler and speculation estimate a step's time."""

    multiplications: int = 0  # for a prompt token near the start
    multiplications_per_position: int = 0  # for each earlier token
    weights: int = 0  # read in every step
    routed_weights: int = 0  # read only if a token is routed to them
    routed_weights_per_token: int = 0
    head_weights: int = 0  # multiplied only for tokens that need logits
    cache_reads_per_position: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def attention_breakeven_len(self) -> float:
        """The position at which a prompt token takes twice the multiplications of one near the start."""
        return (
            self.multiplications / self.multiplications_per_position if self.multiplications_per_position else math.inf
        )


@dataclass(frozen=True, slots=True)
class Loader:
    """What a layer loads itself with."""

    ops: Ops
    read: Callable[[str], Weight]  # a tensor's slice, by name, in the format in which it is to be kept
    collectives: Collectives | None = None  # if there are several ranks
    formats: Formats = field(default_factory=dict)  # of what `read` returns

    def read_float32(self, name: str) -> Tensor:
        stored = self.read(name)
        assert isinstance(stored, Tensor)
        return stored.to(self.ops.device).float().clone()

    @property
    def all_reduce(self) -> Callable[[Tensor], Tensor]:
        """From a rank's part of a result to the `hidden_states` that `Ops.rms_norm` takes."""
        return partial(self.collectives.all_reduce, add=self.ops.sum_partials) if self.collectives else lambda it: it


class Layer:
    """A part of a model, made for one rank. It describes itself without any weights, and runs once it is loaded.

    Attributes that are layers, or lists of them, are its children. Each method's default covers those.
    """

    def children(self) -> Iterator["Layer"]:
        values: list[Any] = [it for value in vars(self).values() for it in (value if type(value) is list else [value])]
        return (value for value in values if isinstance(value, Layer))

    def tensors(self) -> TensorTable:
        return {name: entry for child in self.children() for name, entry in child.tensors().items()}

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        """The layer's ops with their sizes."""
        return (shape for child in self.children() for shape in child.shapes(formats))

    def cache_specs(self) -> list[AnyCacheSpec]:
        return [spec for child in self.children() for spec in child.cache_specs()]

    def cost(self) -> Cost:
        return sum((child.cost() for child in self.children()), Cost())

    def load(self, loader: Loader) -> None:
        """Read each of `tensors` once. They are read ahead in their order, so keep to it."""
        for child in list(self.children()):
            child.load(loader)
