import json
from pathlib import Path

import pytest

from farspan.common.errors import StartupError
from farspan.kernels.specs import IndexerSpec
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.startup.checkpoint import open_checkpoint
from tests.support.checkpoints import CONFIGS, m3_config, write_config
from tests.support.families import FAMILIES, YARN

LLAMA, QWEN_MOE = CONFIGS["llama3"], CONFIGS["qwen3_moe"]
ROPE_BY_KIND = {"rope_parameters": FAMILIES["gemma4_text"]["rope_parameters"]}
MINISTRAL3 = FAMILIES["mistral"] | {"architectures": ["Ministral3ForCausalLM"]}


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
        (QWEN_MOE | {"attention_bias": True}, "attention_bias"),
        (CONFIGS["granitemoe"] | {"mlp_bias": True}, "mlp_bias"),
        (LLAMA | {"sliding_window": 4096}, "sliding_window"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type"),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor"),
        (LLAMA | {"rope_scaling": "yes"}, "rope_scaling"),
        (QWEN_MOE | {"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.rope_type"),
        (QWEN_MOE | {"use_sliding_window": True}, "use_sliding_window"),
        (QWEN_MOE | {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        (QWEN_MOE | {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        (QWEN_MOE | {"rope_scaling": YARN | {"factor": 0.5}}, "rope_scaling.factor"),
        (QWEN_MOE | {"rope_scaling": YARN | {"type": "linear"}}, "rope_scaling.type"),
        (QWEN_MOE | {"rope_scaling": YARN | {"extrapolation_factor": 2}}, "rope_scaling.extrapolation_factor"),
        (FAMILIES["qwen2"] | {"final_logit_softcapping": 30}, """--hf-overrides '{"final_logit_softcapping": null}'"""),
        (FAMILIES["mistral"] | {"is_causal": False}, "is_causal"),
        (FAMILIES["mistral3"] | {"rope_scaling": YARN}, "sets rope_scaling"),
        (MINISTRAL3 | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        (FAMILIES["granite4"] | {"layer_types": ["mamba", "attention"]}, '"mamba" is not supported'),
        (FAMILIES["granite4"] | {"position_embedding_type": "nope"}, "position_embedding_type"),
        (FAMILIES["minimax_m2"] | {"attn_type_list": [1, 0]}, "attn_type_list"),
        (FAMILIES["glm4_moe"] | {"n_group": 3}, "n_group"),
        (FAMILIES["glm4_moe"] | {"topk_group": 1}, "topk_group"),
        (FAMILIES["gemma4_text"] | {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        (FAMILIES["gemma4_text"] | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (FAMILIES["gemma4_text"] | {"per_layer_config": {"1": {"sliding_window": 9}}}, "per_layer_config.1.sliding"),
        (FAMILIES["mimo_v2"] | {"attention_projection_layout": "fused_qkv"}, "attention_projection_layout"),
        (FAMILIES["mimo_v2"] | {"v_head_dim": 128}, "v_head_dim"),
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


def test_notes_from_tools_are_accepted_and_an_older_family_only_warns(caplog):
    notes = {"unsloth_version": "2026.1", "_name_or_path": "a/b", "use_mrope": False, "attention_dropout": 0.1}
    assert model_spec(FAMILIES["qwen2"] | notes) == model_spec(FAMILIES["qwen2"])
    assert not caplog.text
    assert model_spec(LLAMA | {"clip_qkv": 8}) == model_spec(LLAMA)
    assert "clip_qkv" in caplog.text


def test_mimos_window_counts_the_query_in_either_spelling():
    for spelling in ({"sliding_window": 128}, {"sliding_window": 129, "sliding_window_size": 128}):
        assert model_spec(FAMILIES["mimo_v2"] | spelling).layers[1].attention.window == 128


def open_with(folder, config, overrides):
    return open_checkpoint(WorkerConfig(str(write_config(folder, config)), hf_overrides=overrides), weights=False)


def test_overrides_are_merged_at_any_depth(tmp_path):
    config = FAMILIES["gemma4_moe"] | {"clip_qkv": 8}
    overrides = '{"clip_qkv": null, "text_config": {"rope_parameters": {"full_attention": {"rope_theta": 5}}}}'
    rope = open_with(tmp_path, config, overrides).model.spec.rope
    assert (rope.theta, rope.scaling.turning_share) == (5, 0.25)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (LLAMA, "{rope: 1}", "not valid JSON"),
        (LLAMA, '{"rope_theta": NaN}', "NaN is not a number"),
        (LLAMA, "[1]", "must be a JSON object"),
        (LLAMA, "[" * 5000, "more than 200"),
        (LLAMA, '{"rope_scalng": {"factor": 2}}', "sets rope_scalng.factor, which would have no effect"),
        (LLAMA, '{"eos_token_id": 7}', "sets eos_token_id"),
        (LLAMA, '{"rope_parameters": {"rope_type": "yarn"}}', "sets rope_parameters.rope_type"),
        (m3_config(), '{"rope_theta": 5}', "its settings are in text_config"),
        (FAMILIES["gemma4_text"], '{"rope_theta": 5}', "sets rope_theta, which would have no effect"),
        (FAMILIES["mimo_v2"] | ROPE_BY_KIND, json.dumps({"rope_scaling": YARN}), "sets rope_scaling.rope_type"),
        (LLAMA, '{"rope_theta": -1}', "rope_theta to -1"),
    ],
    ids=range(11),
)
def test_an_override_that_cannot_work_is_refused(config, overrides, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        open_with(tmp_path, config, overrides)


def test_the_indexer_comes_from_the_config():
    sparse = {"sparse_index_dim": 64, "sparse_topk_blocks": 8, "sparse_local_block": 2, "sparse_init_block": 1}
    indexers = [layer.attention.indexer for layer in model_spec(m3_config(sparse)).layers]
    assert indexers == [None, IndexerSpec(64, 8, 2, 1), IndexerSpec(64, 8, 2, 1)]


@pytest.mark.parametrize(("name", "heads", "kv_heads", "layers"), [("m3-mini", 64, 4, 4), ("m3-nano", 16, 1, 2)])
def test_the_benchmark_models_have_m3s_attention(name, heads, kv_heads, layers):
    spec = model_spec(json.loads((Path(__file__).parents[3] / "benchmarks/models" / name / "config.json").read_text()))
    geometry = [(it.attention.num_heads, it.attention.num_kv_heads, it.attention.indexer) for it in spec.layers]
    assert geometry == [(heads, kv_heads, IndexerSpec(128, 16))] * layers
