"""Small configs for every architecture, and random checkpoints of them as transformers saves them."""

import copy
import dataclasses
import json
import re

import torch
from safetensors.torch import load_file, save_file

from farspan.model_worker.layers.base import Layer

_COMMON = {
    "vocab_size": 515,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def m3_config(sparse=None, **text):
    """M3 as it is published: a dense layer with full attention, then two sparse MoE layers."""
    layers = [0, 1, 1]
    return {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "image_token_index": 513,
        "video_token_index": 514,
        "projector_hidden_size": 32,
        "vision_config": {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
        "text_config": {
            **_COMMON,
            "num_hidden_layers": 3,
            "head_dim": 128,
            "max_position_embeddings": 1048576,
            "use_gemma_norm": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_head",
            "attention_output_gate": False,
            "rope_theta": 5000000,
            "rotary_dim": 64,
            "partial_rotary_factor": 0.5,
            "hidden_act": "swigluoai",
            "swiglu_alpha": 1.702,
            "swiglu_limit": 1.5,  # low enough for activations of unit size to reach
            "dense_intermediate_size": 192,
            "intermediate_size": 64,
            "shared_intermediate_size": 64,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "n_shared_experts": 1,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "routed_scaling_factor": 2.0,
            "moe_layer_freq": layers,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "sparse_attention_config": {
                "use_sparse_attention": True,
                "sparse_num_index_heads": 2,
                "sparse_index_dim": 128,
                "sparse_block_size": 128,
                "sparse_topk_blocks": 16,
                "sparse_init_block": 0,
                "sparse_local_block": 1,
                "sparse_score_type": "max",
                "sparse_attention_freq": layers,
                "sparse_disable_index_value": layers,
                **(sparse or {}),
            },
            **text,
        },
    }


CONFIGS = {
    "llama3": {
        **_COMMON,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    },
    "granitemoe": {
        **_COMMON,
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.09,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
    "qwen3": {**_COMMON, "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3_moe": {
        **_COMMON,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "m3": m3_config(),
    # Selection starts after 384 tokens, and the shared expert is one and a half routed ones wide.
    "m3_short": m3_config({"sparse_topk_blocks": 3, "sparse_local_block": 2}, shared_intermediate_size=96),
}
CONFIGS["qwen3_moe_unnormalized"] = {**CONFIGS["qwen3_moe"], "norm_topk_prob": False}

# The least that has every kind of layer. Triton's interpreter runs a step of it in a second.
TINY_M3 = m3_config(
    {
        "sparse_topk_blocks": 2,
        "sparse_num_index_heads": 1,
        "sparse_index_dim": 32,
        "sparse_attention_freq": [0, 1],
        "sparse_disable_index_value": [0, 1],
    },
    num_hidden_layers=2,
    moe_layer_freq=[0, 1],
    hidden_size=64,
    head_dim=32,
    rotary_dim=16,
    num_attention_heads=2,
    num_key_value_heads=1,
    num_local_experts=4,
)

_SPARSE_LAYERS = [0] * 3 + [1] * 57
FULL_M3 = m3_config(
    {
        "sparse_num_index_heads": 4,
        "sparse_attention_freq": _SPARSE_LAYERS,
        "sparse_disable_index_value": _SPARSE_LAYERS,
    },
    vocab_size=200064,
    hidden_size=6144,
    num_hidden_layers=60,
    num_attention_heads=64,
    num_key_value_heads=4,
    dense_intermediate_size=12288,
    intermediate_size=3072,
    shared_intermediate_size=3072,
    num_local_experts=128,
    num_experts_per_tok=4,
    moe_layer_freq=_SPARSE_LAYERS,
) | {
    "projector_hidden_size": 6144,
    "vision_config": {
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "patch_size": 14,
    },
}

# It divides among 8 ranks, in MXFP8 too, and they then outnumber its KV heads as they do M3's.
M3_FOR_EIGHT_RANKS = m3_config(
    {"sparse_num_index_heads": 4},
    num_attention_heads=8,
    num_key_value_heads=4,
    dense_intermediate_size=512,
    intermediate_size=256,
    shared_intermediate_size=256,
)

MXFP8_CONFIG = {
    "quant_method": "mxfp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [1, 32],
    "ignored_layers": ["lm_head", "model.embed_tokens", "vision_tower", "multi_modal_projector", "patch_merge_mlp"],
}
_M3_QUANTIZED = re.compile(r"language_model\.model\.layers\..*(_proj|\.w[123])\.weight")


def write_config(folder, config):
    """All that `--load-format dummy` needs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_random_checkpoint(folder, config, *, seed=0, max_shard_size="1GB", adjust=lambda name, values: values):
    """Save BF16 weights under their published names, and return the transformers model that has them in float32.

    `config` is written as given. transformers' own spelling of it is left in `saved_config.json`. `adjust` may
    change each tensor's random values.
    """
    import transformers

    settings = copy.deepcopy(config)
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class(transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if "norm" in name:
            values = 0.2 * values + (0 if "text_config" in config else 1)
        elif tensor.ndim == 1:
            values *= 0.1
        elif "embed_tokens" not in name:
            values *= tensor.shape[-1] ** -0.5
        tensor.copy_(adjust(name, values).bfloat16())
    copy.deepcopy(model).bfloat16().save_pretrained(folder, max_shard_size=max_shard_size)
    (folder / "config.json").rename(folder / "saved_config.json")
    write_config(folder, config)
    return model


def save_as_mxfp8(original, folder, pattern=_M3_QUANTIZED):
    """Copy a one-file checkpoint in the layout of M3's MXFP8 release, and return a folder with the same values in BF16.

    It uses none of Farspan's code. The scales are not the tightest, so quantizing the BF16 copy gives other codes.
    """
    config, generator = json.loads((original / "config.json").read_text()), torch.Generator().manual_seed(0)
    stored, plain = load_file(original / "model.safetensors"), {}
    for name, weight in list(stored.items()):
        if pattern.fullmatch(name):
            blocks = weight.float().unflatten(-1, (-1, 32))
            exponents = (blocks.abs().amax(-1) / 448).log2().ceil()
            exponents += torch.randint(12, exponents.shape, generator=generator)  # some codes become subnormal
            codes = (blocks / 2 ** exponents[..., None]).to(torch.float8_e4m3fn)
            stored[name], stored[name + "_scale_inv"] = codes.flatten(-2), (exponents + 127).to(torch.uint8)
            weight = (codes.float() * 2 ** exponents[..., None]).flatten(-2).bfloat16()
        plain[name] = weight
    save_file(stored, write_config(folder, config | {"quantization_config": MXFP8_CONFIG}) / "model.safetensors")
    dequantized = write_config(folder / "dequantized", config)
    save_file(plain, dequantized / "model.safetensors", {"format": "pt"})
    return dequantized


def held_weight_bytes(value, seen=None):
    """The bytes of every tensor that a model reaches, each counted once."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, Layer):
        value = list(vars(value).values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return sum(held_weight_bytes(part, seen) for part in value) if isinstance(value, list | tuple) else 0
