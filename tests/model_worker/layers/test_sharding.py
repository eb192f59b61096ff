import pytest

from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.layers.sharding import Layout
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.startup.build_engine import start_engine
from tests.support.checkpoints import CONFIGS, FULL_M3, write_config

SMOL = CONFIGS["llama3"] | {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
TWELVE_HEADS = SMOL | {"num_attention_heads": 12, "num_key_value_heads": 4}
SIX_EXPERTS = CONFIGS["granitemoe"] | {"num_local_experts": 6}


@pytest.mark.parametrize(
    ("config", "layout", "mxfp8", "message"),
    [
        (SMOL, Layout(2), False, "2 does not divide the 9 attention heads; the sizes that work are 1, 3$"),
        (SMOL, Layout(9), False, "9 does not divide the MLP's width of 1536"),
        (SMOL, Layout(3, True), False, "needs experts, and this llama model has none"),
        (TWELVE_HEADS, Layout(6), False, "nor a multiple of the 4 KV heads; the sizes that work are 1, 2, 4, 12$"),
        (SIX_EXPERTS, Layout(4, True), False, "the 6 experts; the sizes that work with --enable-expert-p.* are 1, 2$"),
        (SIX_EXPERTS, Layout(4), True, "width of 64 into whole MXFP8 blocks of 32; the sizes that work are 1, 2$"),
        (FULL_M3, Layout(6), False, "the sizes that work are 1, 2, 4, 8, 16, 32, 64$"),
        (FULL_M3, Layout(64), True, "the sizes that work are 1, 2, 4, 8, 16, 32$"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_those_that_do(config, layout, mxfp8, message):
    with pytest.raises(StartupError, match=message):
        layout.check(model_spec(config), mxfp8)


def test_it_is_refused_before_any_rank_is_started(tmp_path, monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(StartupError, match="the sizes that work are 1, 3"):
        start_engine(WorkerConfig(str(write_config(tmp_path, SMOL)), "cpu", tensor_parallel_size=2))
