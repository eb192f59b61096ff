"""The architectures that the worker serves, by the names in config.json."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from farspan.common.errors import StartupError
from farspan.model_worker.layers.moe import MoeSpec
from farspan.model_worker.layers.sharding import WHOLE, IndivisibleError, Shard
from farspan.model_worker.models.decoder import Architecture, CausalLM
from farspan.model_worker.models.granite_moe import GRANITE_MOE, granite_moe
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.idefics3 import IDEFICS3, idefics3
from farspan.model_worker.models.llama import LLAMA, llama
from farspan.model_worker.models.minimax_m3 import MINIMAX_M3, minimax_m3
from farspan.model_worker.models.qwen3 import QWEN3, qwen3, qwen3_moe
from farspan.model_worker.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class _Family:
    class_name: str  # in config.json's `architectures`
    model_type: str  # for a config that was saved without a model, and so names no architecture
    read_config: Callable[[ConfigFile], ModelSpec]
    architecture: Architecture


# By `ModelSpec.architecture`.
_FAMILIES = {
    "granitemoe": _Family("GraniteMoeForCausalLM", "granitemoe", granite_moe, GRANITE_MOE),
    "idefics3": _Family("Idefics3ForConditionalGeneration", "idefics3", idefics3, IDEFICS3),
    "llama": _Family("LlamaForCausalLM", "llama", llama, LLAMA),
    "minimax_m3": _Family("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", minimax_m3, MINIMAX_M3),
    "qwen3": _Family("Qwen3ForCausalLM", "qwen3", qwen3, QWEN3),
    "qwen3_moe": _Family("Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe, QWEN3),
}
ARCHITECTURES = {family.class_name: family for family in _FAMILIES.values()}


def model_spec(config: dict[str, Any]) -> ModelSpec:
    """Describe the model of a config.json, or refuse it by naming the setting that cannot run."""
    listed, model_type = config.get("architectures"), str(config.get("model_type"))
    by_type = next((name for name, family in ARCHITECTURES.items() if family.model_type == model_type), model_type)
    name = str(listed[0]) if isinstance(listed, list) and listed else by_type
    if name not in ARCHITECTURES:
        raise StartupError(f"unknown architecture {name!r} in config.json: supported are {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name].read_config(ConfigFile(config))


def build_model(spec: ModelSpec, shard: Shard = WHOLE) -> CausalLM:
    """The model's layers for one rank, not yet loaded. Refuses a number of ranks that does not divide it."""
    if shard.expert_parallel and not any(isinstance(layer.mlp, MoeSpec) for layer in spec.layers):
        raise StartupError(f"--enable-expert-parallel needs experts, and this {spec.architecture} model has none")
    try:
        return _build(spec, shard)
    except IndivisibleError as error:
        sizes = ", ".join(map(str, sizes_that_divide(spec, shard)))
        mode = " with --enable-expert-parallel" if shard.expert_parallel else ""
        raise StartupError(
            f"--tensor-parallel-size {shard.size} {error}; the sizes that work{mode} are {sizes}"
        ) from None


def sizes_that_divide(spec: ModelSpec, like: Shard) -> Iterator[int]:
    """The numbers of ranks that work with the other settings of `like`."""
    for size in range(1, spec.layers[0].attention.num_heads + 1):
        with suppress(IndivisibleError):
            _build(spec, replace(like, rank=0, size=size))
            yield size


def _build(spec: ModelSpec, shard: Shard) -> CausalLM:
    shard = replace(shard, expert_parallel=shard.expert_parallel and shard.size > 1)
    return CausalLM(_FAMILIES[spec.architecture].architecture, spec, shard)
