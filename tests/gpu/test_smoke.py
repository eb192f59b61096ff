"""The most that a card can show in a few minutes: every op at M3's sizes, and a tiny M3 against the CPU."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.gpu.sizes import sized
from farspan.kernels.formats.matrix import NVFP4
from farspan.kernels.self_check import SelfCheck
from farspan.kernels.shapes import AttentionShape, ExpertsShape
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.loading.sources import RandomWeights
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts
from farspan.model_worker.startup.load_rank import rank_backend
from tests.support.checkpoints import CONFIGS, FULL_M3, M3_FOR_EIGHT_RANKS, TINY_M3, write_config
from tests.support.engines import generate_with_logits, random_tokens, relative_errors, seeded, small_engine
from tests.support.vision_checkpoints import M3 as M3_WITH_A_TOWER

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "bf16": {},
    "recipe": {
        "quantization": "mxfp8",
        "kv_cache_dtype": "fp8",
        "tensor_parallel_size": 8,
        "enable_expert_parallel": True,
        "language_model_only": True,
    },
}
LAYOUTS["context"] = LAYOUTS["recipe"] | {"decode_context_parallel_size": 2}  # only its attention differs


def m3_shapes():
    """Nothing without a GPU, since they take a second to list."""
    small = M3_WITH_A_TOWER | {"text_config": M3_FOR_EIGHT_RANKS["text_config"]}
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), sized(FULL_M3, small))
        for name, settings in LAYOUTS.items() if torch.cuda.is_available() else ():
            config = WorkerConfig(folder, "cuda", **settings)
            for shape in dict.fromkeys(rank_parts(open_checkpoint(config, weights=False), config).shapes()):
                if name != "context" or isinstance(shape, AttentionShape):
                    yield pytest.param(config, shape, id=f"{name}-{type(shape).__name__}")
                if name == "recipe" and isinstance(shape, ExpertsShape) and shape.slots:  # as M3.1 has them
                    shape = replace(shape, gate_up_format=NVFP4, down_format=NVFP4)
                    yield pytest.param(config, shape, id="nvfp4-ExpertsShape")


def test_a_tiny_m3_with_graphs_gives_the_logits_of_the_cpu(tmp_path):
    config = sized(CONFIGS["m3_short"], TINY_M3)
    table = build_model(model_spec(config)).tensors()
    source, folder = RandomWeights(table, torch.device("cpu")), write_config(tmp_path, config)
    save_file({name: source.read(name) for name in table}, folder / "model.safetensors")
    lengths = sized((5, 126, 700), (5, 382))
    # The bias makes both engines draw token 7, so that they decode the same sequence.
    requests = [seeded(it, random_tokens(it, it), max_tokens=4, logit_bias={7: 100.0}) for it in lengths]
    engines = (small_engine(folder, device=device, dtype="bfloat16", max_num_seqs=4) for device in ("cuda", "cpu"))
    (_, logits), (_, expected) = (generate_with_logits(engine, requests) for engine in engines)
    errors = torch.cat([relative_errors(logits[seed], expected[seed]) for seed in expected])
    assert errors.median() < 0.03 and errors.max() < 0.7  # rounding may flip a close choice of expert or block


def test_a_first_start_checks_sizes_and_warms_up_the_engine(tmp_path):
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": sized(64, 16), "max_model_len": sized(1024, 40)}
    folder, settings["gpu_memory_utilization"] = write_config(tmp_path, TINY_M3), sized(0.05, 0.15)
    engine = start_engine(WorkerConfig(str(folder), "cuda", load_format="dummy", language_model_only=True, **settings))
    assert len(engine.generate([seeded(0, random_tokens(20), max_tokens=3)])[0].token_ids) == 3


@pytest.mark.parametrize(("config", "shape"), list(m3_shapes()))
def test_an_op_matches_its_reference_in_every_tile(config, shape):
    ops = rank_backend(config, RankInfo())
    findings = SelfCheck(ops).run(shape)
    ops.platform.release_memory()  # other tests run beside this one
    assert findings and not [f"{it.op} ({it.sizes}): {it.fault}" for it in findings if it.fault]
