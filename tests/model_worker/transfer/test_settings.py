from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.loading.sources import RandomWeights
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.offload.pages import sections_of
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.transfers import with_chosen_transport
from farspan.model_worker.transfer import nixl
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import small_engine
from tests.support.families import FAMILIES
from tests.support.hybrid import RECURRENT
from tests.support.ranks import config_of

FOLDER = {"kv_offload_dir": "kv"}


@pytest.mark.parametrize(
    ("has_nixl", "settings", "outcome"),
    [
        (True, {}, "off"),
        (True, {"role": "decode"}, "nixl"),
        (True, {"kv_transport": "nixl"}, "nixl"),
        (True, {"role": "decode", "kv_resident_share": 0.5, **FOLDER}, "disk"),
        (False, FOLDER, "off"),
        (False, {"role": "prefill", **FOLDER}, "disk"),
        (False, {"role": "prefill"}, "--role prefill .* needs NIXL .* needs --kv-offload-dir"),
        (False, {"kv_transport": "nixl"}, "--kv-transport nixl needs NIXL"),
        (True, {"kv_transport": "disk"}, "--kv-transport disk needs --kv-offload-dir"),
        (True, {"role": "decode", "kv_transport": "off"}, "--role decode .* is off"),
        (True, {"role": "decode", "enable_prefix_caching": False}, "--role decode .* needs prefix caching"),
        (True, {"role": "all"}, "--role must be"),
        (True, {"kv_lease_timeout": 0}, "--kv-lease-timeout must be"),
    ],
)
def test_the_transport_is_chosen_or_the_flags_refused(monkeypatch, has_nixl, settings, outcome):
    monkeypatch.setattr(nixl, "installed_package", lambda: "nixl" if has_nixl else None)
    if not outcome.startswith("--"):
        assert with_chosen_transport(WorkerConfig("model", **settings)).kv_transport == outcome
        return
    with pytest.raises(StartupError, match=outcome):
        with_chosen_transport(WorkerConfig("model", **settings))


def test_the_weights_identity_follows_the_weights_and_not_their_files(tmp_path):
    model = build_model(model_spec(CONFIGS["llama3"]))
    source = RandomWeights(model.tensors(), torch.device("cpu"))
    tensors = {name: source.read(name) for name in model.tensors()}

    def identity(name, tensors):
        save_file(tensors, write_config(tmp_path / name, CONFIGS["llama3"]) / "model.safetensors")
        return small_engine(tmp_path / name, enforce_eager=True).info.weights_identity

    tuned = {name: values * (1.5 if "1.mlp.up_proj" in name else 1) for name, values in tensors.items()}
    assert identity("first", tensors) == identity("copy", tensors) != identity("tuned", tuned)


@pytest.mark.parametrize("config", [*FAMILIES.values(), RECURRENT["qwen3_next"]], ids=[*FAMILIES, "qwen3_next"])
def test_the_parts_cover_every_familys_pages(tmp_path, config):
    config = config_of(
        write_config(tmp_path, config), load_format="dummy", language_model_only=True, kv_cache_dtype="fp8"
    )
    worker = start_engine(replace(config, kv_transport="nixl", enforce_eager=True), warm_up=False).runner.executor
    layout = worker.transfer.layout
    pages = [tensor[0].nbytes for section in sections_of(worker.caches) for tensor in section]
    assert sum(map(layout.mean_block_bytes, layout.parts)) == sum(pages)
