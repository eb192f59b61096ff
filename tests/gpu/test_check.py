"""The driver of `make gpu-check`, and the simulated GPU on which it is rehearsed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import check
from benchmarks.gpu.parts import PARTS, Part

ROOT = Path(__file__).parents[2]
ABSENT = ["aiohttp", "av", "cachetools", "google", "grpc", "jiter", "openai", "opentelemetry", "orjson", "redis"]
ABSENT += ["llguidance", "transformers", "trustme"]

pytestmark = pytest.mark.slow


def run_check(*argv):
    return subprocess.run(
        [sys.executable, "-m", check.__name__, *map(str, argv)], cwd=ROOT, capture_output=True, text=True
    )


def test_every_file_of_gpu_tests_is_in_one_part():
    files = [path for path in (ROOT / "tests").rglob("test_*.py") if path != Path(__file__)]
    on_any_back_end = (ROOT / "tests/kernels", ROOT / "tests/kernels/vision")  # through the `ops` fixture
    for path in files:
        text = path.read_text()
        if "mark.cross_compile" in text:  # it needs no card
            continue
        if "mark.gpu" in text or "mark.triton" in text or (path.parent in on_any_back_end and "(ops" in text):
            assert sum(path.is_relative_to(ROOT / it) for part in PARTS.values() for it in part.tests) == 1, path


def test_the_parts_need_none_of_the_services_packages():
    tests = [it for part in PARTS.values() for it in part.tests if not part.needs]
    code = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); import benchmarks.gpu.tables, pytest; "
    code += f"sys.exit(pytest.main(['--collect-only', '-q', *{tests}]))"
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_card_nothing_passes(tmp_path):
    run = run_check("--output", tmp_path)
    assert run.returncode == 1 and "device cuda is absent" in run.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("body", "limit_s", "outcome"),
    [("assert 1 == 2", 0, "FAILED"), ("pytest.skip()", 0, "FAILED"), ("time.sleep(600)", 1, "TIMED OUT")],
)
def test_a_part_passes_only_if_its_tests_ran_to_their_end(tmp_path, body, limit_s, outcome):
    (tmp_path / "test_part.py").write_text(f"import pytest, time\n@pytest.mark.gpu\ndef test_it(): {body}\n")
    result = check.run_part(Part((str(tmp_path),)), dict(os.environ), limit_s)
    assert result["outcome"] == outcome and len(result["failures"]) == ("assert" in body)


@pytest.mark.alone
def test_a_rehearsal_runs_the_engines_cuda_paths_and_leaves_result_files(tmp_path):
    run = run_check("--rehearse", "--part", "ranks", "bench-offload", "--output", tmp_path, "--commit", "abc")
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    ranks, table = (json.loads((tmp_path / f"{it}-rehearsal.json").read_text()) for it in ("ranks", "bench-offload"))
    assert (ranks["outcome"], ranks["card"], ranks["commit"]) == ("passed", "Simulated GPU", "abc")
    assert ranks["tests"] == {"passed": 4, "failed": 0, "skipped": 1} and len(table["rows"]) == 3


_FAULTS = """
import pytest, torch
from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.startup.build_engine import start_engine

ones = torch.ones(2, device="cuda")
for fault in (ones.numpy, lambda: ones + torch.ones(2), lambda: torch.ones(2)[ones.long()]):
    pytest.raises(RuntimeError, fault).match("wrong device")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    pytest.raises(RuntimeError, ones.tolist).match("waits for the device")

sizes = {"max_num_batched_tokens": 32, "max_model_len": 99}
config = WorkerConfig("benchmarks/models/m3-tiny", "cuda", load_format="dummy", **sizes)
start_engine(config)
cos_sin, first = Rotary.cos_sin, {}
Rotary.cos_sin = lambda self, at: first.setdefault(4, cos_sin(self, at)) if len(at) == 4 else cos_sin(self, at)
pytest.raises(StartupError, start_engine, config).match("the CUDA graph for 4 tokens does not give")
"""


def test_the_simulation_finds_wrong_devices_and_waits_and_the_self_check_a_stale_graph():
    paths = os.pathsep.join([str(ROOT / "tests/support/simulated_gpu/site"), str(ROOT)])
    environment = os.environ | {"PYTHONPATH": paths, check.REHEARSAL_VARIABLE: "cpu"}
    run = subprocess.run([sys.executable, "-c", _FAULTS], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
