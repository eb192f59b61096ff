"""The architectures that the worker serves, by the names in config.json."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from farspan.common.errors import StartupError
from farspan.kernels.formats.mxfp8 import BLOCK
from farspan.model_worker.models.granite_moe import granite_moe
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.idefics3 import idefics3
from farspan.model_worker.models.llama import llama
from farspan.model_worker.models.minimax_m3 import minimax_m3
from farspan.model_worker.models.qwen3 import qwen3, qwen3_moe
from farspan.model_worker.models.spec import ModelSpec

ARCHITECTURES: dict[str, Callable[[ConfigFile], ModelSpec]] = {
    "GraniteMoeForCausalLM": granite_moe,
    "Idefics3ForConditionalGeneration": idefics3,
    "LlamaForCausalLM": llama,
    "MiniMaxM3SparseForConditionalGeneration": minimax_m3,
    "Qwen3ForCausalLM": qwen3,
    "Qwen3MoeForCausalLM": qwen3_moe,
}

# For a config that was saved without a model, and so names no architecture.
_MODEL_TYPES = {
    "granitemoe": "GraniteMoeForCausalLM",
    "idefics3": "Idefics3ForConditionalGeneration",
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
    top = ConfigFile(config)
    return replace(ARCHITECTURES[name](top), stored_as_mxfp8=_is_mxfp8(top) or _is_mxfp8(top.section("text_config")))


def _is_mxfp8(config: ConfigFile) -> bool:
    """Which tensors are quantized is decided by their scales, since `ignored_layers` does not use their names."""
    if "quantization_config" not in config:
        return False
    quantization = config.section("quantization_config")
    if quantization.get("quant_method") != "mxfp8":
        quantization.refuse("quant_method", 'only "mxfp8" is supported')
    quantization.require("weight_block_size", [1, BLOCK])
    return True
