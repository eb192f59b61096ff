import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from farspan.common.errors import StartupError
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.host import cgroup_headrooms
from farspan.kernels.platforms import Platform
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.memory import GIB, Capacity, Footprint
from tests.support.checkpoints import CONFIGS, save_random_checkpoint, write_config
from tests.support.engines import answers, generate_with_logits, random_tokens, seeded, small_engine

DOWN = "model.layers.1.mlp.down_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_random_checkpoint(folder, CONFIGS["llama3"], max_shard_size="300KB")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def shard(folder):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][DOWN]


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(shard(folder)).items()}
    edit(tensors)
    save_file(tensors, shard(folder))


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        start_engine(WorkerConfig(str(folder), **{"device": "cpu", **settings}))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda it: shard(it).unlink(), ".safetensors is missing"),
        (lambda it: shard(it).write_bytes(shard(it).read_bytes()[:-9]), ".safetensors is damaged"),
        (lambda it: shard(it).write_bytes(b""), ".safetensors is damaged"),
        (lambda it: shard(it).write_text("version https://git-lfs.github.com/spec/v1"), ".safetensors is damaged"),
        (lambda it: (it / INDEX).unlink(), "--load-format dummy"),
        (lambda it: (it / INDEX).write_text("{}"), "no weight_map"),
        (lambda it: (it / INDEX).write_text('{"weight_map": {"a": "../b"}}'), "outside its folder"),
        (lambda it: (it / "config.json").unlink(), "has no config.json"),
        (lambda it: (it / "config.json").write_text("{"), "config.json"),
        (lambda it: edit_tensors(it, lambda t: t.pop(DOWN)), f"lacks tensor {DOWN}"),
        (lambda it: edit_tensors(it, lambda t: t.update({DOWN: t[DOWN][1:]})), f"{DOWN} has shape [127, 192]"),
        (lambda it: edit_tensors(it, lambda t: t.update({DOWN: t[DOWN].char()})), f"{DOWN} is I8"),
        (lambda it: write_config(it, CONFIGS["llama3"] | {"num_hidden_layers": 1}), "tensor 'model.layers.1."),
    ],
)
def test_a_damaged_checkpoint_is_refused_in_one_line(folder, damage, cause):
    damage(folder)
    assert cause in refusal(folder)


def test_too_little_memory_is_refused_before_any_weight_is_read(tmp_path):
    huge = write_config(tmp_path / "huge", CONFIGS["llama3"] | {"hidden_size": 1 << 20, "intermediate_size": 1 << 20})
    assert refusal(huge).startswith("too little memory: the weights need 12")
    small = write_config(tmp_path / "small", CONFIGS["llama3"])
    assert "--kv-cache-memory-bytes" in refusal(small, kv_cache_memory_bytes=1 << 50)
    assert "--max-model-len" in refusal(small, max_model_len=1 << 40)


def test_a_cache_too_small_for_the_context_is_refused(original):
    assert "holds 1024 tokens" in refusal(original, kv_cache_memory_bytes=1 << 20, max_model_len=1025)
    assert "a single page" in refusal(original, kv_cache_memory_bytes=1000)


def test_an_absent_device_is_refused(original):
    assert "cuda:99 is absent" in refusal(original, device="cuda:99")


@pytest.mark.parametrize(
    "setting", [{"dtype": "int4"}, {"load_format": "gguf"}, {"max_num_seqs": 0}, {"gpu_memory_utilization": 1.5}]
)
def test_bad_settings_name_their_flag(setting):
    with pytest.raises(StartupError, match="--" + next(iter(setting)).replace("_", "-")):
        WorkerConfig("model", **setting)


def test_the_default_cache_leaves_a_laptop_half_its_room():
    granite, config = Footprint(3 * GIB, 6 << 20, 131072), WorkerConfig("model")

    def capacity(config, room):
        return granite.capacity(config, granite.host_cache_bytes(config, room))

    assert capacity(config, 3 * GIB) == Capacity(256, 32768)
    assert capacity(config, 500 * GIB) == Capacity(1024 + 512, 131072)
    assert capacity(replace(config, max_model_len=65536), 3 * GIB) == Capacity(512, 65536)


def test_container_limits_count_at_every_level_and_file_cache_does_not(tmp_path):
    files = {
        "self": "4:memory:/old\n3:cpu:/other\n0::/pod/box\n",
        "pod/box/memory.max": "max",
        "pod/box/memory.current": "100",
        "pod/memory.max": "1000",
        "pod/memory.current": "900",
        "pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
        "memory/memory.limit_in_bytes": "5000",
        "memory/memory.usage_in_bytes": "3000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_headrooms(tmp_path / "self", tmp_path)) == [2000, 400]


def test_identity_follows_the_weights_and_dtype_but_not_the_folder(original, folder):
    identity = small_engine(original).info.model_identity
    assert small_engine(folder).info.model_identity == identity
    assert small_engine(folder, dtype="bfloat16").info.model_identity != identity
    edit_tensors(folder, lambda tensors: tensors[DOWN].mul_(1.01))
    assert small_engine(folder).info.model_identity != identity


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_weight_file_stays_mapped(folder):
    engine = small_engine(folder)
    assert engine.info.vocab_size == 515 and str(folder) not in Path("/proc/self/maps").read_text()


def test_random_weights_are_seeded_and_give_logits_of_a_sensible_size(tmp_path):
    folder, requests = write_config(tmp_path, CONFIGS["m3"]), [seeded(0, random_tokens(50))]
    outputs, logits = generate_with_logits(small_engine(folder), requests)
    torch.manual_seed(5)
    assert answers(small_engine(folder).generate(requests)) == answers(outputs)
    assert 0.5 < logits[0].std() < 2


@pytest.mark.parametrize("limits", [{}, {"max_model_len": 8, "max_num_batched_tokens": 3}])
def test_warming_up_leaves_no_trace(original, limits):
    engine = start_engine(WorkerConfig(str(original), device="cpu", dtype="float32", **limits))
    requests = [seeded(0, [5, 6])]
    assert answers(engine.generate(requests)) == answers(small_engine(original).generate(requests))


def test_on_a_cpu_the_host_tier_and_the_cache_cannot_both_have_the_same_memory(folder, monkeypatch):
    monkeypatch.setattr("farspan.kernels.host.available_bytes", lambda: 2 * GIB)
    config = WorkerConfig(str(folder), "cpu", kv_cache_memory_bytes=GIB)
    start_engine(config, warm_up=False)
    with pytest.raises(StartupError, match="too little memory"):
        start_engine(replace(config, kv_offloading_size=1), warm_up=False)


def test_the_sampler_has_the_threads_of_its_rank(folder):
    assert small_engine(folder, CpuOps(torch.float32, threads=1)).runner.sampler._kernels.threads == 1


@pytest.mark.parametrize(("enforce_eager", "num_profiled"), [(True, 1), (False, 2)])
def test_a_device_with_its_own_memory_keeps_room_for_the_profiled_steps(folder, enforce_eager, num_profiled):
    class OwnMemory(Platform):
        has_own_memory, spare_bytes = True, 1 << 20

        def available_bytes(self, num_sharing, utilization):
            return 64 << 20

        def staging_buffer(self, shape):
            return torch.empty(shape, dtype=torch.uint8)

        def peak_bytes(self, run):
            run()
            return 8 << 20

    ops = CpuOps(torch.float32)
    ops.platform = OwnMemory(ops.device)
    config = WorkerConfig(str(folder), "cpu", max_num_batched_tokens=64, enforce_eager=enforce_eager)
    engine, requests = start_engine(config, ops, warm_up=False), [seeded(0, random_tokens(200))]
    page_bytes = 4 * 128 * sum(it.values_per_token for it in engine.runner.executor.model.cache_specs())
    assert engine.scheduler.cache.pool.num_pages == ((63 - 8 * num_profiled) << 20) // page_bytes
    assert answers(engine.generate(requests)) == answers(small_engine(folder).generate(requests))
