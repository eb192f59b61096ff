"""The text model of Idefics3 and SmolVLM: a Llama under other names."""

import re
from dataclasses import replace

from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.llama import llama
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

IDEFICS3 = Architecture(
    StandardLayer(),
    body="model.text_model",
    unused=re.compile(r"model\.(vision_model|connector)\..*|.*\.rotary_emb\.inv_freq"),
)


def idefics3(top: ConfigFile) -> ModelSpec:
    config = top.section("text_config")
    config.require("model_type", "llama")
    config.require("qk_layer_norms", False)
    config.require("use_resampler", False)
    top.ignore("scale_factor")  # the vision tower's
    config.ignore("pixel_shuffle_factor", "perceiver_config")
    tied = top.flag("tie_word_embeddings", False)
    return replace(llama(config), architecture="idefics3", tied_embeddings=tied)
