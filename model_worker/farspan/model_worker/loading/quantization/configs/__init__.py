"""Reads a checkpoint's quantization config, with a file for each tool that writes one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from farspan.checkpoint.files import read_json
from farspan.model_worker.loading.quantization.configs import awq, compressed_tensors, floats, gptq, modelopt, quark
from farspan.model_worker.loading.quantization.schemes import QuantizationConfig
from farspan.model_worker.models.hf_config import ConfigFile

_READERS: dict[str, Callable[[ConfigFile, ConfigFile], QuantizationConfig]] = {
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": floats.read_fp8,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": floats.read_mxfp4,
    "mxfp8": floats.read_mxfp8,
    "quark": quark.read,
}
"""By `quant_method`. Each takes the quantization's settings and the whole of config.json."""


def read_quantization(folder: Path, model_config: dict[str, Any]) -> QuantizationConfig | None:
    """None if the checkpoint is not quantized. Refuses what is not served, by naming the setting."""
    top = ConfigFile(model_config)
    if isinstance(mlx := model_config.get("quantization"), dict) and "bits" in mlx:
        top.refuse("quantization", "MLX checkpoints are not supported")
    for place in (top, top.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if key in place:
                settings = place.section(key)
                return _read(settings, top, "modelopt" if "quant_algo" in settings else None)
    if values := read_json(folder / "hf_quant_config.json"):
        return modelopt.read(ConfigFile(values, file="hf_quant_config.json"), top)
    if values := read_json(folder / "quantize_config.json"):
        return _read(ConfigFile(values, file="quantize_config.json"), top, "gptq")
    return None


def _read(settings: ConfigFile, top: ConfigFile, default_method: str | None) -> QuantizationConfig:
    method = str(settings.get("quant_method", default_method)).lower()
    method = "modelopt" if method.startswith("modelopt") else method
    if method not in _READERS:
        settings.refuse("quant_method", f"that is not supported, only {', '.join(_READERS)}")
    return _READERS[method](settings, top)
