import pytest
import torch

from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.models.registry import model_spec
from tests.support.checkpoints import CONFIGS

POSITIONS = torch.cat([torch.arange(300), torch.arange(1_048_000, 1_048_700)])


def rotary_of(name):
    return Rotary(model_spec(CONFIGS[name]).rope, torch.device("cpu"))


def test_a_row_depends_only_on_its_position():
    rotary = rotary_of("m3")
    assert torch.equal(rotary.cos_sin(POSITIONS), torch.cat([rotary.cos_sin(one) for one in POSITIONS.split(1)]))


@pytest.mark.parametrize("name", ["llama3", "m3"])
def test_angles_match_transformers_at_a_million_tokens(name):
    import transformers
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
    from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLRotaryEmbedding

    if name == "m3":
        oracle = MiniMaxM3VLRotaryEmbedding(transformers.MiniMaxM3VLTextConfig(**CONFIGS[name]["text_config"]))
    else:
        scaling = dict(CONFIGS[name]["rope_scaling"])
        oracle = LlamaRotaryEmbedding(transformers.LlamaConfig(head_dim=64, rope_theta=1e4, rope_scaling=scaling))
    cos, sin = oracle(torch.zeros(1), POSITIONS[None])
    expected = torch.cat([cos[0, :, :32], sin[0, :, :32]], dim=1)
    torch.testing.assert_close(rotary_of(name).cos_sin(POSITIONS), expected, rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    "settings",
    [{}, {"truncate": False}, {"mscale": 0.7, "mscale_all_dim": 1.3}, {"attention_factor": 0.8, "beta_fast": 8}],
)
def test_yarn_matches_transformers(settings):
    import transformers
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    scaling = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096} | settings
    oracle = LlamaRotaryEmbedding(transformers.LlamaConfig(head_dim=64, rope_theta=1e4, rope_scaling=dict(scaling)))
    cos, sin = oracle(torch.zeros(1), POSITIONS[None])
    rotary = Rotary(model_spec(CONFIGS["llama3"] | {"rope_scaling": scaling}).rope, torch.device("cpu"))
    torch.testing.assert_close(
        rotary.cos_sin(POSITIONS), torch.cat([cos[0, :, :32], sin[0, :, :32]], 1), rtol=0, atol=4e-7
    )
