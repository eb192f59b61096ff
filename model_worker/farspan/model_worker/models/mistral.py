"""Mistral and Ministral, which are Llama with windows; Mixtral; and the text model of Mistral 3."""

import re
from dataclasses import replace

from farspan.model_worker.layers.moe import MoeNames, MoeSpec
from farspan.model_worker.models.common_config import (
    dense_decoder,
    top_k_routing,
    with_experts,
    with_windows,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

MISTRAL = Architecture(StandardLayer("block_sparse_moe", MoeNames(expert_parts=("w1", "w3", "w2"))))
MISTRAL3 = replace(
    MISTRAL,
    body="language_model.model",
    head="language_model.lm_head",
    unused=re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*"),
    other_prefixes={"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
)


def mistral(config: ConfigFile, theta: float = 10_000.0) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096)
    config.require("hidden_act", "silu", "swish")
    base = dense_decoder(config, theta=theta, handled=("sliding_window",))
    return replace(with_windows(base, config, ["sliding_window" in config] * len(base.layers)), architecture="mistral")


def ministral3(config: ConfigFile) -> ModelSpec:
    """Only those that do not scale their queries by position."""
    config.get("rope_parameters")
    config.section("rope_parameters").require("llama_4_scaling_beta", 0)
    return mistral(config.with_defaults(sliding_window=None, rms_norm_eps=1e-5, head_dim=128))


def mixtral(config: ConfigFile) -> ModelSpec:
    base = mistral(config.with_defaults(sliding_window=None, rms_norm_eps=1e-5), theta=1e6)
    count = config.integer("num_local_experts")
    moe = MoeSpec(config.integer("intermediate_size"), count, top_k_routing(config, count))
    return replace(with_experts(base, moe), architecture="mixtral")


def mistral3(top: ConfigFile) -> ModelSpec:
    config = top.section("text_config")
    config.require("model_type", "mistral", "ministral", "ministral3")
    text = ministral3(config) if config.get("model_type", "mistral") == "ministral3" else mistral(config)
    return replace(text, architecture="mistral3", tied_embeddings=top.flag("tie_word_embeddings", text.tied_embeddings))
