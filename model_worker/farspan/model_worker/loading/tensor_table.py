"""Checks a checkpoint's headers against the tensors that the model needs."""

import re
from collections.abc import Mapping

from farspan.common.errors import StartupError
from farspan.model_worker.layers.base import TensorTable
from farspan.model_worker.loading.quantization.schemes import QuantizationConfig
from farspan.model_worker.loading.quantization.spellings import recognize
from farspan.model_worker.loading.quantization.stored import FLOAT_TYPES, Header, Module, StoredMatrix
from farspan.model_worker.models.decoder import CausalLM

# For quantized activations and KV caches. Neither is calibrated here.
_UNUSED_SCALES = re.compile(
    r".*\.((input|output|activation|[qkv]|kv|prob)_(scale|zero_point)|input_(global_scale|scale_inv))"
)
_WEIGHT_SCALES = ("_scale", "_scale_inv")


def check_tensors(
    model: CausalLM,
    headers: Mapping[str, Header],
    quantization: QuantizationConfig | None = None,
    others: TensorTable | None = None,
) -> dict[str, StoredMatrix]:
    """Account for every tensor of a checkpoint. Returns the matrices that are quantized, by the model's names."""
    table, stored = model.tensors() | (others or {}), {}
    for name, entry in table.items():
        is_plain = name in headers and headers[name].dtype in FLOAT_TYPES
        if quantization and len(entry.shape) in (2, 3) and not is_plain:
            module = Module(name.removesuffix(".weight"), entry.shape, headers, quantization)
            if matrix := recognize(module):
                stored[name] = matrix
    plain = [name for name in table if name not in stored]
    for name in plain:
        if name in headers:
            _check_plain(name, table[name].shape, headers, quantization)
    if missing := [name for name in plain if name not in headers]:
        raise StartupError(f"the checkpoint lacks tensor {_missing_name(missing[0], headers)}{_and_more(missing)}")
    placed = {*plain, *(name for matrix in stored.values() for name in matrix.names)}
    extra = [name for name in headers if name not in placed and not model.skips(name)]
    if model.spec.tied_embeddings:  # some store the head anyway
        head = model.embedding.untied_head_name.removesuffix("weight")
        extra = [name for name in extra if not name.startswith(head) or name == head + "bias"]
    if unknown := [name for name in extra if not (quantization and _UNUSED_SCALES.fullmatch(name))]:
        raise StartupError(
            f"config.json leaves no place for the checkpoint's tensor {unknown[0]!r}{_and_more(unknown)}"
        )
    return stored


def _check_plain(
    name: str, shape: tuple[int, ...], headers: Mapping[str, Header], quantization: QuantizationConfig | None
) -> None:
    dtype = headers[name].dtype
    if dtype not in FLOAT_TYPES:
        cause = "which is in no supported format" if quantization else "but config.json has no quantization_config"
        raise StartupError(f"tensor {name} is {dtype}, {cause}")
    if headers[name].shape != shape:
        raise StartupError(f"tensor {name} has shape {list(headers[name].shape)}; config.json implies {list(shape)}")
    for scales in (name + suffix for suffix in _WEIGHT_SCALES if name + suffix in headers):
        raise StartupError(f"tensor {name} is {dtype}, which is not quantized, but it has the scales {scales}")


def _missing_name(name: str, headers: Mapping[str, Header]) -> str:
    """With what the checkpoint has of its module, since the codes of a quantized one may have another name."""
    module = name.removesuffix("weight")
    if (fused := re.sub(r"[qkv]_proj\.weight$", "qkv_proj.weight", name)) in headers:
        return f"{name} (it has {fused}, and the order of a fused projection's rows cannot be known)"
    found = sorted(it.removeprefix(module) for it in headers if it.startswith(module))
    return f"{name} (or its quantized codes: the module has only {found})" if found else name


def _and_more(names: list[str]) -> str:
    return f" and {len(names) - 1} more" if len(names) > 1 else ""
