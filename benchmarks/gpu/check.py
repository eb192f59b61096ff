"""Test and measure the GPU back end: `make gpu-check`. It needs no network, model or installed package of ours.

The exit status is the tests'. A missed target is shown but fails nothing, since cards differ.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from benchmarks.cpu import top_p
from benchmarks.gpu import attention, engine, offload, products
from benchmarks.gpu.timing import Ceilings, Result
from farspan.kernels.backend import load_backend, resolve_device
from farspan.kernels.specs import UnsupportedError

ROOT = Path(__file__).parents[2]
TESTS = [
    "tests/kernels",
    "tests/model_worker/offload",
    "tests/model_worker/sampling/test_distribution.py",
    "tests/model_worker/sampling/test_sampler.py",
    "tests/model_worker/engine/test_gpu_engine.py",
    "tests/model_worker/engine/test_triton_engine.py",
    "tests/model_worker/multimodal/vision/test_triton_tower.py",
    "tests/model_worker/distributed/test_gpu_ranks.py",
    "tests/model_worker/speculation/test_triton.py",
]


def run_tests() -> bool:
    """Most of the time goes to compiling, so tests run in parallel, except for those that need the card's memory."""
    workers = ["-n", str(min(14, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", *TESTS, "-m"]
    selections = [["(gpu or triton) and not cross_compile and not whole_gpu", *workers], ["whole_gpu"]]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    statuses = [subprocess.call([*pytest, *selection], cwd=ROOT, env=environment) for selection in selections]
    return not any(statuses)


def measure_top_p(device: torch.device) -> Iterator[Result]:
    rows, vocab_size = top_p.SHAPES["cuda"]
    for kind in top_p.KINDS:
        inputs = [top_p.make_logits(kind, rows, vocab_size, device) for _ in range(4)]
        ours, theirs = (top_p.microseconds(method, inputs, 0.1) for method in (top_p.our_top_p, top_p.sorted_top_p))
        detail = f"{ours:.0f} us, torch sort {theirs:.0f} us"
        yield Result(f"Top-p, {rows} x {vocab_size:,}, {kind} logits", detail, theirs / ours, "x", 15)


def measure(device: torch.device) -> Iterator[Result]:
    torch.manual_seed(0)
    ops, ceilings = load_backend(device, torch.bfloat16), Ceilings.measure()
    print(f"\n{torch.cuda.get_device_name(device)}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"Copy {ceilings.bytes_per_s / 1e12:.2f} TB/s, dense product {ceilings.flops / 1e12:.0f} TFLOP/s")
    yield from measure_top_p(device)
    yield from products.measure(ops, ceilings)
    yield from attention.measure(ops, ceilings)
    yield from engine.measure()
    yield from offload.measure()


def row(result: Result) -> str:
    ratio = f"{result.ratio:.{2 if result.unit == 'x' else 0}f}{result.unit}"
    verdict = ""
    if result.target is not None:
        verdict = f"{'meets' if result.ratio >= result.target else 'MISSES'} {result.target:g}{result.unit}"
    return f"{result.what:<44} {ratio:>7}  {verdict:<12} {result.detail}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmarks"])
    only, start = parser.parse_args().only, time.monotonic()
    try:
        device = resolve_device("cuda")
    except UnsupportedError as error:
        sys.exit(f"gpu-check: {error}")
    passed = only == "benchmarks" or run_tests()
    if only != "tests":
        for result in measure(device):
            print(row(result), flush=True)
    outcome = "not run" if only == "benchmarks" else "passed" if passed else "FAILED"
    print(f"Tests {outcome}; {time.monotonic() - start:.0f} s in all")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
