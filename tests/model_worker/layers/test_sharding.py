import pytest

from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.startup.build_engine import start_engine
from tests.support.checkpoints import CONFIGS, FULL_M3, write_config

SMOL = CONFIGS["llama3"] | {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
TWELVE_HEADS = SMOL | {"num_attention_heads": 12, "num_key_value_heads": 4}
SIX_EXPERTS = CONFIGS["granitemoe"] | {"num_local_experts": 6}


@pytest.mark.parametrize(
    ("config", "shard", "message"),
    [
        (SMOL, Shard(0, 2), "2 does not divide the 9 attention heads; the sizes that work are 1, 3$"),
        (SMOL, Shard(0, 9), "9 does not divide the MLP's width of 1536"),
        (SMOL, Shard(0, 3, True), "needs experts, and this llama model has none"),
        (TWELVE_HEADS, Shard(0, 6), "nor a multiple of the 4 KV heads; the sizes that work are 1, 2, 4, 12$"),
        (SIX_EXPERTS, Shard(0, 4, True), "the 6 experts; the sizes that work with --enable-expert-p.* are 1, 2$"),
        (FULL_M3, Shard(0, 6), "the sizes that work are 1, 2, 4, 8, 16, 32, 64$"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_those_that_do(config, shard, message):
    with pytest.raises(StartupError, match=message):
        build_model(model_spec(config), shard)


def test_it_is_refused_before_any_rank_is_started(tmp_path, monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(StartupError, match="the sizes that work are 1, 3"):
        start_engine(WorkerConfig(str(write_config(tmp_path, SMOL)), "cpu", tensor_parallel_size=2))
