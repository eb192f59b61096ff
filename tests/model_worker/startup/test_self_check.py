"""The self-check at start-up and as a command, on sound kernels and on broken ones."""

import json
import logging
import re
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pytest
import torch

from farspan.common.errors import StartupError
from farspan.kernels import disk_cache
from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.cpu.gemm import linear
from farspan.kernels.cpu.gemm.tiles import amx
from farspan.kernels.cpu.sampling.launch import CpuSampling
from farspan.kernels.cpu.vision.backend import CpuVision
from farspan.kernels.self_check import SelfCheck
from farspan.kernels.shapes import AllReduceShape, LinearShape
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts
from farspan.model_worker.startup.self_check import check_kernels
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line
from tests.support import vision_checkpoints
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.drafts import LAYOUTS, eagle3, save_draft


@pytest.fixture(autouse=True)
def own_verdicts(tmp_path, monkeypatch):
    """Compiled code stays in the shared cache, since compiling it again would take a minute."""
    shared = disk_cache.cache_path

    def cache_path(kind, *key):
        return tmp_path / shared(kind, *key).name if kind == "passed" else shared(kind, *key)

    monkeypatch.setattr(disk_cache, "cache_path", cache_path)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    configs = {"m3": vision_checkpoints.M3, "granite": CONFIGS["granitemoe"]}
    return {name: str(write_config(tmp_path_factory.mktemp(name), config)) for name, config in configs.items()}


def config_of(model, **settings):
    return WorkerConfig(model, "cpu", load_format="dummy", kv_cache_memory_bytes=1 << 24, **settings)


def shapes_of(config):
    return list(rank_parts(open_checkpoint(config, weights=False), config).shapes())


def run_check(*argv):
    command, args = parse_command_line(COMMANDS, ["check", *argv], {})
    command.run(args)


def break_op(monkeypatch, owner, name, spoil):
    sound = getattr(owner, name)

    def broken(*args, **options):
        result = sound(*args, **options)
        spoil(result[0] if isinstance(result, tuple) else result)
        return result

    monkeypatch.setattr(owner, name, broken)


def spoil_last(result):
    result.view(-1)[-1] += 1


@pytest.mark.parametrize("isa", available_instruction_sets())
@pytest.mark.slow
def test_the_command_reports_every_op_of_every_instruction_set_as_sound(models, capsys, isa):
    run_check(models["m3"], f"--cpu-instruction-set={isa}")
    report = capsys.readouterr().out
    assert f"Kernels: cpu ({isa}," in report and "llvmlite" in report and "FAILED" not in report
    ops = {line.split("  ")[0] for line in report.splitlines() if line.endswith(" ok")}
    assert ops >= {"linear", "embed", "moe", "route", "select_blocks", "sparse_attention", "vision attention", "draw"}


@pytest.mark.parametrize("isa", [available_instruction_sets()[0], "amx-bf16-emulated"])
@pytest.mark.parametrize("flags", [["--quantization=mxfp8", "--kv-cache-dtype=fp8"], ["--dtype=float32"]])
def test_other_formats_are_sound_too(models, capsys, isa, flags):
    run_check(models["m3"], f"--cpu-instruction-set={isa}", "--language-model-only", *flags)
    assert re.search(r"^(\d\d) of \1 checks passed", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    ("model", "owner", "name", "reported"),
    [
        *(("m3", CpuOps, it, it) for it in ("linear", "embed", "rms_norm", "mlp", "moe", "rope_and_cache")),
        *(("m3", CpuOps, it, it) for it in ("select_blocks", "sparse_attention", "sparse_attention_in_waves")),
        *(("m3", CpuVision, it, f"vision {it}") for it in ("affine", "layer_norm", "attention")),
        *(("granite", CpuSampling, it, it) for it in ("draw", "penalize", "logprobs")),
        ("granite", CpuOps, "attention", "attention"),
    ],
)
def test_one_wrong_element_of_any_op_is_named(models, monkeypatch, model, owner, name, reported):
    break_op(monkeypatch, owner, name, spoil_last)
    with pytest.raises(StartupError, match=f"kernel for {reported} .* its error against the reference is"):
        check_kernels(CpuOps(torch.bfloat16, "portable"), shapes_of(config_of(models[model])))


def test_a_result_that_is_close_but_depends_on_the_batch_fails(monkeypatch):
    break_op(monkeypatch, CpuOps, "linear", lambda result: result.mul_(1 + 1e-6 * (len(result) == 2)))
    with pytest.raises(StartupError, match=r"linear \(40 x 64\) .* bits depend on the batch"):
        check_kernels(CpuOps(torch.bfloat16), [LinearShape(40, 64)])


def test_a_kernel_that_does_not_run_is_named(monkeypatch):
    monkeypatch.setattr(CpuOps, "sum_partials", lambda self, partials: 1 / 0)
    with pytest.raises(StartupError, match=r"sum_partials \(8 ranks of 64\) .* it raised ZeroDivisionError"):
        check_kernels(CpuOps(torch.bfloat16), [AllReduceShape(8, 64)])


def tile_that_ignores_a_row(e, halves):
    parameters = e.parameters

    def with_a_row_less(*kinds):
        a, a_stride, rows, *others = parameters(*kinds)
        return [a, a_stride, rows.masked_fill(rows.compare(">", 17), rows - 1), *others]

    e.parameters = with_a_row_less
    amx._tile(e, halves)


def test_broken_machine_code_stops_start_up_and_takes_back_an_earlier_verdict(models, monkeypatch, capsys):
    isa = "amx-bf16-emulated"
    config = config_of(models["granite"], cpu_instruction_set=isa)
    start_engine(config)
    sound = linear.matmul_address

    def broken(gemm):
        tiles = (*gemm.tiles[:16], *[partial(tile_that_ignores_a_row, halves=2)] * 16)
        return sound(replace(gemm, tiles=tiles) if gemm.tile_rows == 32 else gemm)

    monkeypatch.setattr(linear, "matmul_address", broken)
    with pytest.raises(StartupError, match="kernel for linear"):
        run_check(models["granite"], f"--cpu-instruction-set={isa}")
    assert re.search(r"^linear .* FAILED$", capsys.readouterr().out, re.MULTILINE)
    with pytest.raises(StartupError, match=f"the {isa} kernel for linear .* --cpu-instruction-set .*portable"):
        start_engine(config)


def test_a_verdict_serves_later_starts_but_no_other_instruction_set_or_shape(models, monkeypatch, caplog):
    config, checked, run = config_of(models["granite"]), [], SelfCheck.run
    monkeypatch.setattr(SelfCheck, "run", lambda self, shape: checked.append(shape) or run(self, shape))
    with caplog.at_level(logging.INFO):
        start_engine(config)
    assert set(checked) == set(shapes_of(config)) and len(checked) == len(set(checked))
    assert "Compiling and checking the kernels" in caplog.text and "routine" not in caplog.text
    checked.clear()
    start_engine(config)
    assert not checked
    check_kernels(CpuOps(torch.bfloat16), [*shapes_of(config), LinearShape(7, 9)])
    check_kernels(CpuOps(torch.bfloat16, "avx512-bf16-emulated"), [LinearShape(7, 9)])
    assert checked == [LinearShape(7, 9)] * 2


_SERVE_AFTER_WARM_UP = """
import json, sys, numpy
from dataclasses import replace
from farspan.kernels.cpu.runtime import compiler
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.multimodal.item import MediaItem
from farspan.model_worker.startup.build_engine import start_engine
from tests.support.engines import random_tokens, seeded

engine = start_engine(WorkerConfig(**json.loads(sys.argv[1])))
load, compiler.load = compiler.load, lambda *args: print(args[0], args[2]) or load(*args)
image = seeded(1, [513] * 20, max_tokens=3)
pixels = numpy.zeros((1, 56, 84, 3), "uint8")
options = {"top_p": 0.5, "top_k": 9, "repetition_penalty": 1.1, "num_logprobs": 2, "max_tokens": 12}
requests = [replace(image, media=(MediaItem(b"image", pixels, (5,), 6),)), seeded(2, random_tokens(3000, 0), **options)]
assert len(engine.generate(requests)) == 2
"""


@pytest.mark.parametrize("feature", ["resident share", "eagle3 and quantization"])
@pytest.mark.slow
def test_no_request_meets_a_kernel_that_warm_up_left_out(models, tmp_path, feature):
    """In a new process, where no other test has loaded any."""
    settings = {"kv_resident_share": 0.02, "kv_offloading_size": 0.02}
    if feature != "resident share":
        save_draft(tmp_path / "draft", **LAYOUTS["specforge"])
        draft = eagle3(tmp_path / "draft", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
        settings = {"speculative_config": draft, "quantization": "mxfp8", "kv_cache_dtype": "fp8"}
    argv = [sys.executable, "-c", _SERVE_AFTER_WARM_UP, json.dumps(asdict(config_of(models["m3"], **settings)))]
    for _ in range(2):  # the second start has the verdicts, and so runs no check
        done = subprocess.run(argv, capture_output=True, text=True, check=False, cwd=Path(__file__).parents[3])
        assert (done.returncode, done.stdout) == (0, ""), done.stderr
