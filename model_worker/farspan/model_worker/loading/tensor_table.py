"""Checks a checkpoint's tensors against those that the model needs, and decides which stay MXFP8."""

from collections.abc import Mapping, Set

from farspan.common.errors import StartupError
from farspan.kernels.formats.matrix import ALIGNMENT as BLOCK
from farspan.model_worker.layers.base import TensorTable
from farspan.model_worker.models.decoder import CausalLM

Shape = tuple[int, ...]


def mxfp8_names(table: TensorTable, quantize: bool, scaled: Set[str]) -> frozenset[str]:
    """The tensors to keep as MXFP8, given those that the checkpoint has `scaled`. `table` is the whole model's.

    A pack with a matrix that cannot be MXFP8 is kept in the model's dtype, in which MXFP8 values are exact.
    """
    unfit = {entry.pack for name, entry in table.items() if entry.shape[-1] % BLOCK or not (quantize or name in scaled)}
    return frozenset(name for name, entry in table.items() if entry.pack and entry.pack not in unfit)


def scale_name(name: str) -> str:
    """Despite the name, a weight is its code times its scale."""
    return f"{name}_scale_inv"


def check_shapes(model: CausalLM, shapes: Mapping[str, Shape], others: TensorTable | None = None) -> list[str]:
    """Account for every tensor of a checkpoint. Returns the names of those that are known and not needed."""
    table = model.tensors() | (others or {})
    missing = [name for name in table if name not in shapes]
    if missing:
        raise StartupError(f"the checkpoint lacks tensor {missing[0]}{_and_more(missing)}")
    for name, entry in table.items():
        if shapes[name] != entry.shape:
            raise StartupError(f"tensor {name} has shape {list(shapes[name])}; config.json implies {list(entry.shape)}")
    head = model.embedding.untied_head_name  # which some tied checkpoints store anyway
    placed, heads = table.keys() | map(scale_name, table), (head, scale_name(head))
    extra = [name for name in shapes if name not in placed]
    unknown = [name for name in extra if name not in heads and not model.unused_tensors.fullmatch(name)]
    if unknown:
        raise StartupError(
            f"config.json leaves no place for the checkpoint's tensor {unknown[0]!r}{_and_more(unknown)}"
        )
    return extra


def _and_more(names: list[str]) -> str:
    return f" and {len(names) - 1} more" if len(names) > 1 else ""
