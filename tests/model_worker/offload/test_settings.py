import pytest

from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import GIB, WorkerConfig
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.tools.plan import make_plan
from tests.support.checkpoints import CONFIGS, FULL_M3, write_config


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("m3", {"kv_resident_share": 0.1}, "needs --kv-offloading-size or --kv-offload-dir"),
        ("m3", {"kv_resident_share": 0.0, "kv_offloading_size": 1}, r"--kv-resident-share must be in \(0, 1\]"),
        ("m3", {"kv_offloading_size": float("nan")}, "--kv-offloading-size must be a number of GiB"),
        ("m3", {"kv_offload_dir_size": -1}, "--kv-offload-dir-size must be a number of GiB"),
        ("m3", {"kv_offloading_size": 1, "enable_prefix_caching": False}, "needs prefix caching"),
        ("m3", {"kv_offloading_size": 1e-6}, "--kv-offloading-size has no room for one block"),
        ("m3", {"kv_offloading_size": 1e6}, "too little memory: --kv-offloading-size"),
        ("m3", {"kv_offloading_size": 0.001, "kv_resident_share": 0.1, "max_model_len": 4096}, "holds 256 tokens"),
        ("m3", {"kv_offload_dir": "config.json"}, "cannot use --kv-offload-dir: .*Not a directory"),
        ("qwen3", {"kv_offloading_size": 1, "kv_resident_share": 0.1}, "is for sparse attention"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, monkeypatch, name, settings, message):
    monkeypatch.chdir(write_config(tmp_path, CONFIGS[name]))
    with pytest.raises(StartupError, match=message):
        config = WorkerConfig(str(tmp_path), "cpu", load_format="dummy", kv_cache_memory_bytes=1 << 23, **settings)
        start_engine(config, warm_up=False)


def test_the_plan_covers_the_tiers(tmp_path):
    write_config(tmp_path, FULL_M3 | {"text_config": FULL_M3["text_config"] | {"num_local_experts": 4}})

    def plan(**tiers):
        settings = {"quantization": "mxfp8", "tensor_parallel_size": 4, "language_model_only": True}
        return make_plan(WorkerConfig(str(tmp_path), **settings, **tiers), 140 * GIB)

    always, sparse = 2 * (3 * 256 + 57 * 128), 2 * 57 * 256  # bytes a token on a rank
    resident, paged = plan().layout(4), plan(kv_resident_share=0.1, kv_offloading_size=4000).layout(4)
    assert paged.cached_tokens / resident.cached_tokens == pytest.approx(
        (always + sparse) / (always + sparse / 10), 0.01
    )

    small = plan(kv_resident_share=0.1, kv_offloading_size=100)
    tokens = 25 * GIB // (128 * (always + sparse)) * 128
    assert small.layout(4).longest_context == tokens
    assert "Tokens in host memory" in small.describe() and "10% of the sparse" in small.describe()
    assert "Tokens on disk" in plan(kv_offload_dir="/kv").describe()
