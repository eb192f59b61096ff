"""Small models with recurrent states or sliding windows, and engines whose two pools have known sizes."""

import math

import torch

from farspan.kernels.formats.row_major import RowMajorSizes
from farspan.kernels.platforms import platform_of
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts
from tests.support.checkpoints import save_random_checkpoint

_TEXT = {
    "vocab_size": 515,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": False,
}
_AXES = {"rope_parameters": _TEXT["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
_DENSE = _TEXT | _AXES | {"intermediate_size": 192}
_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}


def _named(class_name, model_type, **settings):
    return {"architectures": [class_name], "model_type": model_type, **settings}


RECURRENT = {
    "qwen3_5_text": _named("Qwen3_5ForCausalLM", "qwen3_5_text", **_DENSE),
    "qwen3_5": _named(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        text_config=_DENSE | {"layer_types": ["full_attention", "linear_attention", "linear_attention"]},
        vision_config=_TOWER,
        tie_word_embeddings=False,
    ),
    "qwen3_5_moe_text": _named("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", **_TEXT | _AXES | _MOE),
    "qwen3_5_moe": _named(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", text_config=_TEXT | _AXES | _MOE, vision_config=_TOWER
    ),
    "qwen3_next": _named(
        "Qwen3NextForCausalLM", "qwen3_next", **_TEXT, **_MOE, intermediate_size=192, mlp_only_layers=[1]
    ),
}


def save_recurrent(folder, name):
    """As `save_random_checkpoint`. Some heads forget so slowly that a state from pages ago matters."""
    config = RECURRENT[name]

    def adjust(tensor, values):
        if tensor.endswith("A_log"):
            return torch.linspace(-6, 1, len(values))
        is_plain_norm = tensor.endswith("linear_attn.norm.weight")
        return values + (is_plain_norm - ("text_config" not in config)) if "norm" in tensor else values

    return save_random_checkpoint(folder, config, adjust=adjust)


def hybrid_engine(folder, ops=None, *, num_pages=64, spare_pages=64, host_pages=0, disk=None, overlap=None, **settings):
    """The bounded pool has `spare_pages` beyond what the flags require. Steps are not timed."""
    settings = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 512, **settings}
    settings["load_format"] = "auto" if any(folder.glob("*.safetensors")) else "dummy"
    probe, dtype = WorkerConfig(str(folder), **settings), getattr(torch, settings["dtype"])
    parts = rank_parts(open_checkpoint(probe, weights=False), probe)
    footprint = parts.footprint(RowMajorSizes(dtype), dtype.itemsize, platform_of(torch.device("cpu")))
    bounded = (footprint.bounded.required_pages(probe) + spare_pages) * footprint.bounded.page_bytes
    total = bounded + num_pages * footprint.page_bytes
    config = WorkerConfig(
        str(folder),
        kv_cache_memory_bytes=total,
        hybrid_cache_share=min((bounded + 1) / total, 0.999),
        kv_offloading_size=host_pages and host_pages * total / num_pages / 2**30,
        kv_offload_dir=disk and str(disk),
        **settings,
    )
    engine = start_engine(config, ops, overlap=overlap, warm_up=False)
    engine.scheduler.budget.cost_per_second = 0.0 if config.offloads else math.inf
    engine.scheduler.record_step_time = lambda chunks, duration_s: None
    return engine


def is_at_rest(engine):
    cache = engine.scheduler.cache
    return all(pool.num_free == pool.num_pages for pool in (cache.pool, cache.bounded_pool))
