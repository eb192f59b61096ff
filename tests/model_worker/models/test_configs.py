import json
from pathlib import Path

import pytest

from farspan.common.errors import StartupError
from farspan.kernels.specs import IndexerSpec
from farspan.model_worker.models.registry import model_spec
from tests.support.checkpoints import CONFIGS, m3_config

LLAMA, QWEN_MOE = CONFIGS["llama3"], CONFIGS["qwen3_moe"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LLAMA | {"architectures": ["MambaForCausalLM"]}, "unknown architecture 'MambaForCausalLM'"),
        ({"model_type": "gpt2"}, "unknown architecture 'gpt2'"),
        (LLAMA | {"hidden_size": None}, "lacks hidden_size"),
        (LLAMA | {"hidden_size": "128"}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers"),
        (LLAMA | {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads"),
        (LLAMA | {"head_dim": 63}, "head_dim"),
        (LLAMA | {"attention_bias": True}, "attention_bias"),
        (LLAMA | {"mlp_bias": True}, "mlp_bias"),
        (LLAMA | {"sliding_window": 4096}, "sliding_window"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type"),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor"),
        (LLAMA | {"rope_scaling": "yes"}, "rope_scaling"),
        (QWEN_MOE | {"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.rope_type"),
        (QWEN_MOE | {"use_sliding_window": True}, "use_sliding_window"),
        (QWEN_MOE | {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        (QWEN_MOE | {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        (m3_config(attention_output_gate=True), "text_config.attention_output_gate"),
        (m3_config(scoring_func="softmax"), "scoring_func"),
        (m3_config(moe_layer_freq=[0, 1]), "moe_layer_freq"),
        (m3_config(partial_rotary_factor=2), "partial_rotary_factor"),
        (m3_config({"sparse_block_size": 64}), "sparse_block_size"),
        (m3_config({"sparse_block_size": None}, index_block_size=64), "index_block_size"),
        (m3_config({"sparse_num_index_heads": 1}), "sparse_num_index_heads"),
        (m3_config({"sparse_index_dim": 32}), "sparse_index_dim"),
        (m3_config({"sparse_local_block": 17}), "sparse_local_block"),
        (m3_config({"sparse_init_block": 16}), "sparse_init_block"),
        (m3_config({"sparse_score_type": "lse"}), "sparse_score_type"),
        (m3_config({"sparse_disable_index_value": [0, 0, 1]}), "sparse_disable_index_value"),
    ],
)
def test_what_cannot_run_is_refused_by_name(config, named):
    with pytest.raises(StartupError, match=named) as refusal:
        model_spec(config)
    assert "\n" not in str(refusal.value)


def test_settings_that_are_off_are_accepted():
    off = {"use_sliding_window": False, "sliding_window": 4096, "quantization_config": None, "rope_scaling": None}
    assert model_spec(QWEN_MOE | off) == model_spec(QWEN_MOE | {"architectures": None})


def test_the_indexer_comes_from_the_config():
    sparse = {"sparse_index_dim": 64, "sparse_topk_blocks": 8, "sparse_local_block": 2, "sparse_init_block": 1}
    indexers = [layer.attention.indexer for layer in model_spec(m3_config(sparse)).layers]
    assert indexers == [None, IndexerSpec(64, 8, 2, 1), IndexerSpec(64, 8, 2, 1)]


@pytest.mark.parametrize(("name", "heads", "kv_heads", "layers"), [("m3-mini", 64, 4, 4), ("m3-nano", 16, 1, 2)])
def test_the_benchmark_models_have_m3s_attention(name, heads, kv_heads, layers):
    spec = model_spec(json.loads((Path(__file__).parents[3] / "benchmarks/models" / name / "config.json").read_text()))
    geometry = [(it.attention.num_heads, it.attention.num_kv_heads, it.attention.indexer) for it in spec.layers]
    assert geometry == [(heads, kv_heads, IndexerSpec(128, 16))] * layers
