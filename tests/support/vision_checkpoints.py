"""Small random models with a vision tower, in their published layouts."""

import copy
import json

import torch

from tests.support.checkpoints import m3_config, write_config

# The published geometry, narrower and shallower: heads of 80 channels, patches of 14 pixels, 2 x 2 of them a token.
M3 = {
    **m3_config({"sparse_topk_blocks": 3, "sparse_local_block": 2}),
    "projector_hidden_size": 72,
    "vision_config": {
        "model_type": "clip_vision_model",
        "hidden_size": 160,
        "intermediate_size": 200,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "patch_size": 14,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "vision_segment_max_frames": 4,
        "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
    },
}
# Tiles of 128 pixels make 4 tokens each.
IDEFICS3 = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "model_type": "idefics3",
    "image_token_id": 513,
    "pad_token_id": 2,
    "scale_factor": 4,
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "llama",
        "vocab_size": 515,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000,
    },
    "vision_config": {
        "hidden_size": 128,
        "intermediate_size": 200,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 128,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    },
}
PREPROCESSOR_CONFIGS = {
    "minimax_m3_vl": {
        "image_processor_type": "MiniMaxM3VLImageProcessor",
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "patch_size": 14,
        "temporal_patch_size": 2,
        "merge_size": 2,
    },
    "idefics3": {
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.5, 0.3, 0.4],
        "do_image_splitting": True,
        "max_image_size": {"longest_edge": 128},
        "size": {"longest_edge": 512},
        "resample": 1,
    },
}


def save_vision_checkpoint(folder, config, *, seed=0):
    """Save BF16 weights and both configs, and return the transformers model that has those weights in float32."""
    import transformers

    settings = copy.deepcopy(config)
    settings["vision_config"].pop("model_type", None)
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class(transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if "norm" in name and name.endswith("weight"):
            values = 0.2 * values + (0 if "language_model" in name else 1)  # M3's text model adds the 1 itself
        elif tensor.ndim == 1:
            values *= 0.1
        elif tensor.ndim > 3:  # a convolution
            values *= tensor[0].numel() ** -0.5
        elif "embed_tokens" not in name and "position_embedding" not in name:
            values *= tensor.shape[-1] ** -0.5
        tensor.copy_(values.bfloat16())
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    (folder / "config.json").rename(folder / "saved_config.json")
    write_config(folder, config)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR_CONFIGS[config["model_type"]]))
    return model
