"""Small configs of the families that have biases, windows or scaled RoPE, in their releases' spelling.

Windows are shorter than a page, one page, or not a multiple of one. Original contexts are 256 tokens.
"""

import json

from tests.support.checkpoints import CONFIGS, save_random_checkpoint, write_config

_BASE = {key: value for key, value in CONFIGS["llama3"].items() if key != "rope_scaling"}
_BASE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_ALTERNATING = ["sliding_attention", "full_attention"]
_GRANITE = {"attention_multiplier": 0.09, "embedding_multiplier": 12.0, "residual_multiplier": 0.6, "logits_scaling": 2}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}


def _config(class_name, model_type, without=(), **settings):
    config = _BASE | {"architectures": [class_name], "model_type": model_type} | settings
    return {key: value for key, value in config.items() if key not in without}


def _with_tower(class_name, model_type, text, tower, **settings):
    inner = {key: value for key, value in text.items() if key != "architectures"}
    return {
        "architectures": [class_name],
        "model_type": model_type,
        "text_config": inner,
        "vision_config": tower,
    } | settings


_MISTRAL = _config("MistralForCausalLM", "mistral", sliding_window=200)
_GEMMA4 = _config(
    "Gemma4ForCausalLM",
    "gemma4_text",
    without=("hidden_act", "rope_theta"),
    hidden_activation="gelu_pytorch_tanh",
    layer_types=_ALTERNATING,
    sliding_window=200,
    global_head_dim=128,
    hidden_size_per_layer_input=0,
    final_logit_softcapping=30.0,
    tie_word_embeddings=True,
    rope_parameters={
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
)
_GEMMA4_MOE = _GEMMA4 | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
_GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}

FAMILIES = {
    "llama_biases": _config(
        "LlamaForCausalLM", "llama", attention_bias=True, mlp_bias=True, rope_scaling={"type": "linear", "factor": 4.0}
    ),
    "qwen2": _config(
        "Qwen2ForCausalLM", "qwen2", rope_scaling=YARN, use_sliding_window=True, sliding_window=128, max_window_layers=1
    ),
    "mistral": _MISTRAL,
    "ministral": _config("MinistralForCausalLM", "ministral", sliding_window=50, layer_types=_ALTERNATING[::-1]),
    "mistral3": _with_tower(
        "Mistral3ForConditionalGeneration",
        "mistral3",
        _MISTRAL | {"sliding_window": None},
        _TOWER | {"model_type": "pixtral"},
        tie_word_embeddings=False,
    ),
    "mixtral": _config("MixtralForCausalLM", "mixtral", **_EXPERTS),
    "granite": _config("GraniteForCausalLM", "granite", **_GRANITE, attention_bias=True, tie_word_embeddings=True),
    "granite_shared": _config(
        "GraniteMoeSharedForCausalLM", "granitemoeshared", **_GRANITE, **_EXPERTS, shared_intermediate_size=192
    ),
    "granite4": _config(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        **_GRANITE,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=192,
    ),
    # With one KV head, two ranks outnumber them.
    "minimax_m2": _config(
        "MiniMaxM2ForCausalLM",
        "minimax_m2",
        **_EXPERTS,
        num_key_value_heads=1,
        rotary_dim=32,
        partial_rotary_factor=0.5,
    ),
    "glm4_moe": _config(
        "Glm4MoeForCausalLM",
        "glm4_moe",
        **_GROUPED,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
        attention_bias=True,
        use_qk_norm=True,
    ),
    "hy3": _config("HYV3ForCausalLM", "hy_v3", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64),
    "gpt_oss": _config(
        "GptOssForCausalLM",
        "gpt_oss",
        **_EXPERTS | {"intermediate_size": 96},  # three MXFP4 blocks, which two ranks do not divide
        layer_types=_ALTERNATING,
        sliding_window=128,
        swiglu_limit=1.5,
        rope_scaling=YARN | {"truncate": False},
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_moe": _with_tower(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        _GEMMA4_MOE,
        _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8},
    ),
    "mimo_v2": _config(
        "MiMoV2FlashForCausalLM",
        "mimo_v2_flash",
        without=("rms_norm_eps",),
        **_GROUPED,
        layernorm_epsilon=1e-5,
        head_dim=96,
        v_head_dim=64,
        num_key_value_heads=1,
        swa_num_key_value_heads=2,
        rope_theta=5e6,
        swa_rope_theta=1e4,
        partial_rotary_factor=0.334,
        hybrid_layer_pattern=[0, 1],
        moe_layer_freq=[0, 1],
        sliding_window=128,
        attention_value_scale=0.707,
    ),
}


def save_family(folder, name):
    """As `save_random_checkpoint`. Sinks and scalars are large enough to matter."""
    config = FAMILIES[name]

    def adjust(tensor, values):
        if tensor.endswith("sinks"):
            return 20 * values + 2
        if tensor.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            return 2 * values + 1
        if "norm" in tensor and "text_config" in config:
            values = values + 1
        return values / 8 if "gemma" in name and "k_norm" in tensor else values  # which has no other attention scale

    return save_random_checkpoint(folder, config, adjust=adjust)


def copy_with_config(source, folder, name="config.json", **changes):
    write_config(folder, json.loads((source / name).read_text()) | changes)
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    return folder
