"""Shows a checkpoint's tensors under the model's names, where it stacks experts, fuses matrices or has another prefix.

Releases and transformers differ in these, so a model lists each matrix on its own and the files' headers decide.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile

import torch
from torch import Tensor

from farspan.common.errors import StartupError
from farspan.model_worker.layers.base import TensorTable
from farspan.model_worker.layers.mlp import GATE_UP_DOWN
from farspan.model_worker.loading.quantization.schemes import QuantizationConfig
from farspan.model_worker.loading.quantization.stored import Header
from farspan.model_worker.models.decoder import CausalLM

_FUSED = re.compile(
    r"(?P<parent>.*\.(experts|shared_mlp))\.((?P<gate_up>gate_up_proj|input_linear)|down_proj|output_linear)"
    r"(?P<suffix>[._][\w.]+|)"
)
_SUFFIXES = {"": ".weight", "_blocks": "_blocks", "_scales": "_scales"}
_SUFFIXES |= {"_scale": ".weight_scale", "_scale_inv": ".weight_scale_inv"}  # any other _name is .name


@dataclass(frozen=True, slots=True)
class View:
    """A stored tensor, or a part of one."""

    stored: str
    header: Header  # of the part
    expert: int | None = None  # along the first axis
    transposed: bool = False
    rows: slice | list[int] | None = None
    below: str | None = None  # a second stored tensor, whose rows follow the first's

    def read(self, read_stored: Callable[[str], Tensor]) -> Tensor:
        whole = read_stored(self.stored)
        whole = whole if self.below is None else torch.cat([whole, read_stored(self.below)])
        part = whole if self.expert is None else whole[self.expert]
        part = part.T if self.transposed else part
        return part if self.rows is None else part[self.rows]


def views_of(
    model: CausalLM, others: TensorTable, headers: Mapping[str, Header], quantization: QuantizationConfig | None
) -> dict[str, View]:
    """A view of every stored tensor. One that the model has no other name for keeps its own."""
    table, views = model.tensors() | others, dict[str, View]()
    prefixes, interleaved = model.architecture.other_prefixes, model.architecture.interleaves_experts
    for stored, header in headers.items():
        name = next((own + stored.removeprefix(it) for it, own in prefixes.items() if stored.startswith(it)), stored)
        whole, fused = View(stored, header), _FUSED.fullmatch(name)
        parts = dict(_parts(fused, whole, table, interleaved, quantization)) if fused else {}
        for key, view in (parts or {name: whole}).items():
            if key in views:
                raise StartupError(f"the checkpoint has tensor {key} twice: in {views[key].stored} and in {stored}")
            views[key] = view
    return views


def _parts(
    fused: re.Match[str], whole: View, table: TensorTable, interleaved: bool, quantization: QuantizationConfig | None
) -> Iterator[tuple[str, View]]:
    parent, is_gate_up, shape = fused["parent"], bool(fused["gate_up"]), whole.header.shape
    suffix = _SUFFIXES.get(fused["suffix"]) or "." + fused["suffix"][1:]
    names = ("w1", "w3", "w2") if f"{parent}.0.w1.weight" in table else GATE_UP_DOWN
    experts = list(takewhile(lambda it: f"{it}.{names[0]}.weight" in table, (f"{parent}.{n}" for n in count())))
    mlps = experts or [parent]
    if (gate := table.get(f"{mlps[0]}.{names[0]}.weight")) is None:
        return
    is_stacked = bool(experts) and shape[:1] == (len(experts),)
    if experts and not is_stacked and shape not in ((), (1,)):
        raise StartupError(f"tensor {whole.stored} has shape {list(shape)}; config.json implies {len(experts)} experts")
    shape = shape[is_stacked:]
    transposed = interleaved and suffix == ".weight" and len(shape) == 2
    shape = shape[::-1] if transposed else shape
    halves: tuple[slice | None, ...] = (None, None)  # a scale for the whole matrix serves both
    if is_gate_up and shape and shape[0] > 1:
        blocks = (
            [it.block[0] for it in quantization.schemes if it.block[0]] if quantization and "scale" in suffix else []
        )
        if shape[0] % 2 or any(gate.shape[0] % block or (interleaved and block > 1) for block in blocks):
            raise StartupError(f"tensor {whole.stored} is {whole.header}, which cannot be cut into gate and up")
        shape = shape[0] // 2, *shape[1:]
        halves = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(shape[0]), slice(shape[0], None))
    header = Header(whole.header.dtype, shape)
    for number, mlp in enumerate(mlps):
        for name, rows in zip(names, halves, strict=False) if is_gate_up else [(names[2], None)]:
            yield f"{mlp}.{name}{suffix}", View(whole.stored, header, number if is_stacked else None, transposed, rows)
