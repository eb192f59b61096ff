"""Workers that report the same `arithmetic` give the same bits, whatever their processors' models."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.model_worker.rank.identity import describe_arithmetic

_DIGESTS = """
import dataclasses, hashlib, os, numpy, torch
from farspan.kernels.cpu.runtime import compiler
host = compiler.host_processor()
compiler.host_processor = lambda: dataclasses.replace(host, name=os.environ["NUMBA_CPU_NAME"])
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.interface.vision import LayerNorm
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.models.spec import RopeSpec
from farspan.model_worker.rank.identity import describe_arithmetic
from farspan.model_worker.multimodal.vision.patches import axial_cos_sin

ops, rows = CpuOps(torch.bfloat16, "avx2"), numpy.random.default_rng(0).standard_normal((64, 1062), "float32")
x, ones = torch.from_numpy(rows), torch.ones(1062)
results = [ops.rms_norm(x, ones, 1e-6), ops.vision.layer_norm(x, LayerNorm(ones, ones, 1e-6))]
results += [Rotary(RopeSpec(size, 1e6), ops.device).cos_sin(torch.arange(999)) for size in (32, 48, 96)]
results.append(axial_cos_sin(torch.arange(999).view(-1, 3), 128, 1e4))
print(describe_arithmetic(ops), [hashlib.sha256(result.numpy()).hexdigest() for result in results])
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or "avx2" not in available_instruction_sets(), reason="needs AVX2")
@pytest.mark.slow
def test_code_for_two_models_of_processor_gives_the_same_bits():
    """LLVM picks vector widths by the model, and torch by what the processor has."""

    def digests(**environ):
        command = [sys.executable, "-c", _DIGESTS]
        return subprocess.run(command, env=os.environ | environ, check=True, capture_output=True, text=True).stdout

    assert digests(NUMBA_CPU_NAME="haswell", ATEN_CPU_CAPABILITY="avx2") == digests(NUMBA_CPU_NAME="znver4") != ""


@pytest.mark.parametrize("width", [3, 32, 80, 1063])
def test_a_norm_sums_in_32_lanes_then_in_4_and_then_in_1(width):
    x = torch.randn(50, width, generator=torch.Generator().manual_seed(0))
    squares, total = x.square().numpy(), np.zeros(50, np.float32)
    for lanes in (32, 4, 1):
        sums = np.pad(total[:, None], ((0, 0), (0, lanes - 1)))
        while squares.shape[1] >= lanes:
            sums, squares = sums + squares[:, :lanes], squares[:, lanes:]
        while sums.shape[1] > 1:
            sums = sum(np.split(sums, max(2, sums.shape[1] // 8), axis=1))
        total = sums[:, 0]
    factors = torch.from_numpy(1 / np.sqrt(total.astype(np.float64) / width + 1e-6)).float()
    assert torch.equal(CpuOps(torch.float32).rms_norm(x, torch.ones(width), 1e-6), x * factors[:, None])


def test_each_instruction_set_has_its_own_arithmetic_and_threads_have_none():
    names = available_instruction_sets()
    described = {describe_arithmetic(CpuOps(torch.bfloat16, name, threads)) for name in names for threads in (1, 3)}
    assert len(described) == len(names)
