"""The architectures that the worker serves, each a config and a table of names over one decoder."""

from collections.abc import Callable
from typing import Any

from farspan.model_worker.models.config_file import ConfigFile
from farspan.model_worker.models.granite_moe import granite_moe
from farspan.model_worker.models.llama import llama
from farspan.model_worker.models.minimax_m3 import minimax_m3
from farspan.model_worker.models.qwen3 import qwen3, qwen3_moe
from farspan.model_worker.models.spec import ModelSpec
from farspan.rpc.startup import StartupError

ARCHITECTURES: dict[str, Callable[[ConfigFile], ModelSpec]] = {
    "GraniteMoeForCausalLM": granite_moe,
    "LlamaForCausalLM": llama,
    "MiniMaxM3SparseForConditionalGeneration": minimax_m3,
    "Qwen3ForCausalLM": qwen3,
    "Qwen3MoeForCausalLM": qwen3_moe,
}

# For a config that was saved without a model, and so names no architecture.
_MODEL_TYPES = {
    "granitemoe": "GraniteMoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "minimax_m3_vl": "MiniMaxM3SparseForConditionalGeneration",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def model_spec(config: dict[str, Any]) -> ModelSpec:
    """Describe the model of a config.json, or refuse it by naming the setting that cannot run."""
    listed, model_type = config.get("architectures"), str(config.get("model_type"))
    name = str(listed[0]) if isinstance(listed, list) and listed else _MODEL_TYPES.get(model_type, model_type)
    if name not in ARCHITECTURES:
        raise StartupError(f"unknown architecture {name!r} in config.json: supported are {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name](ConfigFile(config))
