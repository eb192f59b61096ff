"""The tensors that a model's checkpoint must hold."""

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from enum import Enum, auto

from farspan.common.errors import StartupError
from farspan.kernels.formats.mxfp8 import BLOCK
from farspan.model_worker.models.spec import LayerSpec, MlpSpec, ModelSpec

Shape = tuple[int, ...]


class Role(Enum):
    MATRIX = auto()
    EMBEDDING = auto()  # one that is not also the output head
    ROUTER = auto()
    BIAS = auto()
    NORM = auto()


@dataclass(frozen=True, slots=True)
class TensorEntry:
    shape: Shape
    role: Role = Role.MATRIX
    pack: str = ""  # names the matrices that are stored together, and so in one format; those of none are not MXFP8
    gate_then_up: bool = False  # a stack whose second axis holds two matrices

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def keeps_float32(self) -> bool:
        return self.role in (Role.ROUTER, Role.BIAS, Role.NORM)


Table = dict[str, TensorEntry]


def tensor_table(spec: ModelSpec) -> Table:
    names, vocabulary = spec.names, (spec.vocab_size, spec.hidden_size)
    table = {names.final_norm: TensorEntry((spec.hidden_size,), Role.NORM)}
    if spec.tied_embeddings:
        table[names.embedding] = TensorEntry(vocabulary, pack="vocabulary")
    else:
        table[names.embedding] = TensorEntry(vocabulary, Role.EMBEDDING)
        table[names.head] = TensorEntry(vocabulary)
    for number, layer in enumerate(spec.layers):
        prefix = names.layer.format(number)
        for name, entry in (*_attention_tensors(spec, layer, prefix), *_mlp_tensors(spec, layer, prefix + "mlp")):
            table[prefix + name] = entry
    return table


def mxfp8_names(table: Table, quantize: bool, scaled: Set[str]) -> frozenset[str]:
    """The tensors to keep as MXFP8, given those that the checkpoint has `scaled`. `table` is the whole model's.

    A pack with a matrix that cannot be MXFP8 is kept in the model's dtype, in which MXFP8 values are exact.
    """
    unfit = {entry.pack for name, entry in table.items() if entry.shape[-1] % BLOCK or not (quantize or name in scaled)}
    return frozenset(name for name, entry in table.items() if entry.pack and entry.pack not in unfit)


def scale_name(name: str) -> str:
    """Despite the name, a weight is its code times its scale."""
    return f"{name}_scale_inv"


def check_shapes(spec: ModelSpec, shapes: Mapping[str, Shape], others: Table | None = None) -> list[str]:
    """Account for every tensor of a checkpoint. Returns the names of those that are known and not needed."""
    table = tensor_table(spec) | (others or {})
    missing = [name for name in table if name not in shapes]
    if missing:
        raise StartupError(f"the checkpoint lacks tensor {missing[0]}{_and_more(missing)}")
    for name, entry in table.items():
        if shapes[name] != entry.shape:
            raise StartupError(f"tensor {name} has shape {list(shapes[name])}; config.json implies {list(entry.shape)}")
    placed, heads = table.keys() | map(scale_name, table), (spec.names.head, scale_name(spec.names.head))
    extra = [name for name in shapes if name not in placed]
    unknown = [name for name in extra if name not in heads and not spec.names.unused.fullmatch(name)]
    if unknown:
        raise StartupError(
            f"config.json leaves no place for the checkpoint's tensor {unknown[0]!r}{_and_more(unknown)}"
        )
    return extra


def _and_more(names: list[str]) -> str:
    return f" and {len(names) - 1} more" if len(names) > 1 else ""


def _attention_tensors(spec: ModelSpec, layer: LayerSpec, prefix: str) -> Iterator[tuple[str, TensorEntry]]:
    names, hidden, attention = spec.names, spec.hidden_size, layer.attention
    yield names.attention_norm, TensorEntry((hidden,), Role.NORM)
    for name, width in zip(names.projections, attention.projection_widths, strict=False):
        yield name, TensorEntry((width, hidden), pack=prefix + "projection")
    if spec.head_norms:
        widths = [attention.head_dim] * 2 + ([attention.indexer.head_dim] * 2 if attention.indexer else [])
        for name, width in zip(names.head_norms, widths, strict=False):
            yield name, TensorEntry((width,), Role.NORM)
    yield names.output, TensorEntry((hidden, attention.num_heads * attention.head_dim), pack=prefix + "output")


def _mlp_tensors(spec: ModelSpec, layer: LayerSpec, pack: str) -> Iterator[tuple[str, TensorEntry]]:
    names, hidden, mlp = spec.names, spec.hidden_size, layer.mlp

    def gated(gate_up_down: tuple[str, ...], width: int, expert: int = 0) -> Iterator[tuple[str, TensorEntry]]:
        wide, tall = TensorEntry((width, hidden), pack=pack), TensorEntry((hidden, width), pack=pack)
        for name, entry in zip(gate_up_down, (wide, wide, tall), strict=True):
            yield name.format(expert), entry

    yield names.mlp_norm, TensorEntry((hidden,), Role.NORM)
    if isinstance(mlp, MlpSpec):
        yield from gated(names.mlp, mlp.width)
        return
    yield names.router, TensorEntry((mlp.num_routed, hidden), Role.ROUTER)
    if names.router_bias:
        yield names.router_bias, TensorEntry((mlp.num_routed,), Role.BIAS)
    if names.stacked_experts:
        count = len(mlp.routed_ids)
        yield names.stacked_experts[0], TensorEntry((count, 2 * mlp.width, hidden), pack=pack, gate_then_up=True)
        yield names.stacked_experts[1], TensorEntry((count, hidden, mlp.width), pack=pack)
    else:
        for expert in mlp.routed_ids:
            yield from gated(names.expert, mlp.width, expert)
    if mlp.shared_width:
        yield from gated(names.shared_expert, mlp.shared_width)
