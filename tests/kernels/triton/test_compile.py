"""Every kernel compiles for every supported chip, with the settings that real models launch it with."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import farspan.kernels
from farspan.kernels.formats.matrix import Code
from farspan.kernels.triton.runtime.chip import TARGETS

pytestmark = [pytest.mark.triton, pytest.mark.cross_compile]

MATRIX_KERNELS = {
    "_linear_kernel",
    "_grouped_product_kernel",
    "_prefill_kernel",
    "_decode_kernel",
    "_scan_kernel",
    "_block_major_kernel",
    "_pick_major_kernel",
    "_affine_kernel",
    "_bidirectional_kernel",
}
INSTRUCTIONS = {
    "sm_90": "wgmma.mma_async",
    "sm_100": "tcgen05.mma",
    "sm_103": "tcgen05.mma",
    "gfx942": "v_mfma_f32_16x16x16_bf16",
    "gfx950": "v_mfma_f32_16x16x32_bf16",
}
SCALED_INSTRUCTIONS = {
    "sm_100": "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale",
    "sm_103": "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale",
    "gfx950": "v_mfma_scale_f32_16x16x128_f8f6f4",
}
TENSOR_MEMORY_COLUMNS = 512  # Blackwell's
PRODUCT_KERNELS = {"_linear_kernel", "_grouped_product_kernel"}
FP8_KERNELS = PRODUCT_KERNELS | {
    "_embed_kernel",
    "_rope_and_cache_kernel",
    "_prefill_kernel",
    "_decode_kernel",
    "_scan_kernel",
    "_block_major_kernel",
    "_pick_major_kernel",
}


def kernels_in_the_source():
    sources = (path.read_text() for path in Path(farspan.kernels.__file__).with_name("triton").rglob("*.py"))
    return {name for source in sources for name in re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)}


@pytest.mark.parametrize("chip", TARGETS, ids=lambda chip: chip.arch)
def test_every_kernel_compiles_fits_and_uses_the_matrix_units(chip):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which saves time, and changes no instruction
    command = [sys.executable, "-m", "tests.support.triton_compile", chip.arch]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-4000:]
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    unused = set() if chip.arch in SCALED_INSTRUCTIONS else {"_quantize_kernel"}
    assert {kernel["name"] for kernel in kernels} == kernels_in_the_source() - unused >= MATRIX_KERNELS
    assert {kernel["name"] for kernel in kernels if kernel["reads_fp8"]} >= FP8_KERNELS
    assert {kernel["code"] for kernel in kernels if kernel["name"] in PRODUCT_KERNELS} == {None, *get_args(Code)}
    # A sum along a row follows the layout, and a step's size decides whether the norm gets the ranks' partial results.
    for inputs in ["residual", "hidden_states"], ["hidden_states"]:
        alone, with_partials = (it for it in kernels if (it["name"], it["norm_inputs"]) == ("_rms_norm_kernel", inputs))
        assert alone["layouts"] == with_partials["layouts"] != []
    for kernel in kernels:
        assert kernel["shared_memory_bytes"] <= chip.shared_memory_bytes, kernel
        assert kernel["tensor_memory_columns"] <= TENSOR_MEMORY_COLUMNS, kernel
        instruction = INSTRUCTIONS[chip.arch]
        if kernel["has_e8m0_scales"] and kernel["name"] in PRODUCT_KERNELS:
            instruction = SCALED_INSTRUCTIONS.get(chip.arch, instruction)
        if chip.is_amd and kernel["code"] == "int4" and kernel["group"] == 16:
            instruction = INSTRUCTIONS["gfx942"]  # the only one as short as the group
        if (chip.arch, kernel["name"]) == ("gfx950", "_bidirectional_kernel"):
            # A head of 80 ends in 16 channels, too few for the usual instruction. They take the short one in any batch.
            assert kernel["matrix_instructions"] in ([instruction], [INSTRUCTIONS["gfx942"], instruction]), kernel
            continue
        # One instruction throughout, since two kinds may sum in different orders and break batch invariance.
        assert kernel["matrix_instructions"] == [instruction] * (kernel["name"] in MATRIX_KERNELS), kernel
