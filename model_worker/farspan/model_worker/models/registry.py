"""The architectures that the worker serves, by the names in config.json."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from farspan.common.errors import StartupError
from farspan.model_worker.layers.moe import MoeSpec
from farspan.model_worker.layers.rope_scaling import LinearScaling, YarnScaling
from farspan.model_worker.layers.sharding import WHOLE, IndivisibleError, Shard
from farspan.model_worker.models.decoder import Architecture, CausalLM
from farspan.model_worker.models.gemma4 import GEMMA4, GEMMA4_TEXT, gemma4, gemma4_text
from farspan.model_worker.models.glm4_moe import GLM4_MOE, glm4_moe
from farspan.model_worker.models.gpt_oss import GPT_OSS, gpt_oss
from farspan.model_worker.models.granite import (
    GRANITE,
    GRANITE_SHARED,
    granite,
    granite_moe,
    granite_moe_hybrid,
    granite_moe_shared,
)
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.hy3 import HY3, hy3
from farspan.model_worker.models.idefics3 import IDEFICS3, idefics3
from farspan.model_worker.models.llama import LLAMA, llama
from farspan.model_worker.models.mimo_v2 import MIMO_V2, mimo_v2
from farspan.model_worker.models.minimax_m2 import MINIMAX_M2, minimax_m2
from farspan.model_worker.models.minimax_m3 import MINIMAX_M3, minimax_m3
from farspan.model_worker.models.mistral import MISTRAL, MISTRAL3, ministral3, mistral, mistral3, mixtral
from farspan.model_worker.models.qwen2 import QWEN2, qwen2
from farspan.model_worker.models.qwen3 import QWEN3, qwen3, qwen3_moe
from farspan.model_worker.models.qwen3_5 import QWEN3_5, QWEN3_5_TEXT, QWEN3_NEXT, qwen3_5, qwen3_5_text, qwen3_next
from farspan.model_worker.models.spec import ModelSpec
from farspan.model_worker.models.unknown_settings import check_overrides_were_read, check_unknown_settings


@dataclass(frozen=True, slots=True)
class _Family:
    class_name: str  # in config.json's `architectures`
    model_type: str  # for a config that was saved without a model, and so names no architecture
    read_config: Callable[[ConfigFile], ModelSpec]
    architecture: Architecture


# By `ModelSpec.architecture`.
_FAMILIES = {
    "gemma4": _Family("Gemma4ForConditionalGeneration", "gemma4", gemma4, GEMMA4),
    "gemma4_text": _Family("Gemma4ForCausalLM", "gemma4_text", gemma4_text, GEMMA4_TEXT),
    "glm4_moe": _Family("Glm4MoeForCausalLM", "glm4_moe", glm4_moe, GLM4_MOE),
    "gpt_oss": _Family("GptOssForCausalLM", "gpt_oss", gpt_oss, GPT_OSS),
    "granite": _Family("GraniteForCausalLM", "granite", granite, GRANITE),
    "granitemoe": _Family("GraniteMoeForCausalLM", "granitemoe", granite_moe, GRANITE),
    "granitemoehybrid": _Family("GraniteMoeHybridForCausalLM", "granitemoehybrid", granite_moe_hybrid, GRANITE_SHARED),
    "granitemoeshared": _Family("GraniteMoeSharedForCausalLM", "granitemoeshared", granite_moe_shared, GRANITE_SHARED),
    "hy3": _Family("HYV3ForCausalLM", "hy_v3", hy3, HY3),
    "idefics3": _Family("Idefics3ForConditionalGeneration", "idefics3", idefics3, IDEFICS3),
    "llama": _Family("LlamaForCausalLM", "llama", llama, LLAMA),
    "mimo_v2": _Family("MiMoV2FlashForCausalLM", "mimo_v2_flash", mimo_v2, MIMO_V2),
    "minimax_m2": _Family("MiniMaxM2ForCausalLM", "minimax_m2", minimax_m2, MINIMAX_M2),
    "minimax_m3": _Family("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", minimax_m3, MINIMAX_M3),
    "mistral": _Family("MistralForCausalLM", "mistral", mistral, MISTRAL),
    "mistral3": _Family("Mistral3ForConditionalGeneration", "mistral3", mistral3, MISTRAL3),
    "mixtral": _Family("MixtralForCausalLM", "mixtral", mixtral, MISTRAL),
    "qwen2": _Family("Qwen2ForCausalLM", "qwen2", qwen2, QWEN2),
    "qwen3": _Family("Qwen3ForCausalLM", "qwen3", qwen3, QWEN3),
    "qwen3_5": _Family("Qwen3_5ForConditionalGeneration", "qwen3_5", qwen3_5, QWEN3_5),
    "qwen3_5_moe": _Family(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", partial(qwen3_5, has_experts=True), QWEN3_5
    ),
    "qwen3_5_moe_text": _Family(
        "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", partial(qwen3_5_text, has_experts=True), QWEN3_5_TEXT
    ),
    "qwen3_5_text": _Family("Qwen3_5ForCausalLM", "qwen3_5_text", qwen3_5_text, QWEN3_5_TEXT),
    "qwen3_next": _Family("Qwen3NextForCausalLM", "qwen3_next", qwen3_next, QWEN3_NEXT),
    "qwen3_moe": _Family("Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe, QWEN3),
}
_OTHER_NAMES = (
    _Family("MiMoForCausalLM", "mimo", qwen2, QWEN2),
    _Family("MiMoV2ForCausalLM", "mimo_v2", mimo_v2, MIMO_V2),
    _Family("MinistralForCausalLM", "ministral", mistral, MISTRAL),
    _Family("Ministral3ForCausalLM", "ministral3", ministral3, MISTRAL),
)
ARCHITECTURES = dict(sorted((family.class_name, family) for family in (*_FAMILIES.values(), *_OTHER_NAMES)))
# Earlier releases served these whatever else their configs held, so an unknown setting only gets a warning.
_LENIENT = ("granitemoe", "idefics3", "llama", "minimax_m3", "qwen3", "qwen3_moe")


def model_spec(config: dict[str, Any], overrides: dict[str, Any] | None = None) -> ModelSpec:
    """Describe the model of a config.json, or refuse it by naming the setting that cannot run.

    `overrides` have been merged into `config`. Each must be a setting that the family reads.
    """
    listed, model_type = config.get("architectures"), str(config.get("model_type"))
    by_type = next((name for name, family in ARCHITECTURES.items() if family.model_type == model_type), model_type)
    name = str(listed[0]) if isinstance(listed, list) and listed else by_type
    if name not in ARCHITECTURES:
        raise StartupError(f"unknown architecture {name!r} in config.json: supported are {', '.join(ARCHITECTURES)}")
    file = ConfigFile(config)
    spec = ARCHITECTURES[name].read_config(file)
    check_overrides_were_read(file, overrides or {})
    has_newer_rope = isinstance(spec.rope.scaling, LinearScaling | YarnScaling)
    check_unknown_settings(file, only_warn=spec.architecture in _LENIENT and not has_newer_rope)
    return spec


def build_model(spec: ModelSpec, shard: Shard = WHOLE) -> CausalLM:
    """The model's layers for one rank, not yet loaded. Refuses a number of ranks that does not divide it."""
    if shard.expert_parallel and not any(isinstance(layer.mlp, MoeSpec) for layer in spec.layers):
        raise StartupError(f"--enable-expert-parallel needs experts, and this {spec.architecture} model has none")
    try:
        model = _build(spec, shard)
    except IndivisibleError as error:
        sizes = ", ".join(map(str, sizes_that_divide(spec, shard)))
        mode = " with --enable-expert-parallel" if shard.expert_parallel else ""
        raise StartupError(
            f"--tensor-parallel-size {shard.size} {error}; the sizes that work{mode} are {sizes}"
        ) from None
    if shard.context_parallel_size not in context_parallel_sizes(spec, shard.size):
        splitting = [
            f"{' or '.join(map(str, working))} with --tensor-parallel-size {size}"
            for size in sizes_that_divide(spec, shard)
            if (working := context_parallel_sizes(spec, size)[1:])
        ]
        raise StartupError(
            f"--decode-context-parallel-size {shard.context_parallel_size} does not divide the ranks that hold the "
            f"same keys with --tensor-parallel-size {shard.size}; the sizes that work are "
            + ", ".join(["1", *splitting])
        )
    return model


def context_parallel_sizes(spec: ModelSpec, num_ranks: int) -> list[int]:
    """The sizes that work, ascending: the divisors of the number of ranks that have the same KV head.

    If no ranks do, they still all have the same index keys, and can split those alone.
    """
    full = [it.attention for it in spec.layers if it.delta_rule is None and it.attention.window is None]
    copies = max([1, *(num_ranks // it.num_kv_heads for it in full)])
    if copies == 1 < num_ranks and any(it.indexer for it in full):
        return [1, num_ranks]
    return [size for size in range(1, copies + 1) if copies % size == 0]


def sizes_that_divide(spec: ModelSpec, like: Shard) -> Iterator[int]:
    """The numbers of ranks that work with the other settings of `like`."""
    for size in range(1, spec.layers[0].attention.num_heads + 1):
        with suppress(IndivisibleError):
            _build(spec, replace(like, rank=0, size=size, context_parallel_size=1))
            yield size


def _build(spec: ModelSpec, shard: Shard) -> CausalLM:
    shard = replace(shard, expert_parallel=shard.expert_parallel and shard.size > 1)
    return CausalLM(_FAMILIES[spec.architecture].architecture, spec, shard)
