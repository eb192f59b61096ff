"""Llama, SmolLM2 included."""

from farspan.model_worker.models.common_config import dense_decoder
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

LLAMA = Architecture(StandardLayer())


def llama(config: ConfigFile) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    return dense_decoder(config)
