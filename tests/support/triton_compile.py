"""Compile every kernel at real models' sizes, with no GPU: `python -m tests.support.triton_compile ARCH`.

The ops run on meta tensors, so each kernel gets the settings that it would launch with. Of products that differ only
in the matrix's size, the first is compiled. Prints one JSON line a kernel.
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from farspan.kernels.candidates import merge_candidates
from farspan.kernels.formats.matrix import MXFP4, MXFP8, NVFP4, QuantizedMatrix, WeightFormat
from farspan.kernels.interface.sampling_settings import NUM_COLUMNS, Settings
from farspan.kernels.specs import (
    FP8,
    Activation,
    AttentionSpec,
    HeadNorms,
    IndexerSpec,
    Routing,
    TokenPlacement,
)
from farspan.kernels.triton.backend import TritonOps
from farspan.kernels.triton.runtime.chip import TARGETS
from farspan.kernels.triton.sampling.launch import TritonSampling
from tests.support.families_compile import empty, empty_batch, run_families
from tests.support.vision_compile import run_towers

HIDDEN, VOCAB, CONTEXT = 6144, 200_064, 2**20
SPARSE = AttentionSpec(64, 4, 128, 64, 128**-0.5, IndexerSpec(128, 16))
DENSE = AttentionSpec(64, 4, 128, 64, 128**-0.5)
STEPS = [(1, 1), (32, 1), (64, 1), (256, 1), (2, 4096)]  # sequences, queries in each
END_STEPS = [STEPS[0], STEPS[-1]]
PROJECTION = sum(SPARSE.projection_widths), HIDDEN
# Each way to decode and to scale, with a number of tokens, in the tile that is likeliest not to fit.
PROJECTION_FORMATS = [
    (MXFP4, 1),
    (WeightFormat("int8", has_row_scales=True), 1),
    (WeightFormat("e4m3", 128), 8192),
    (WeightFormat("int4", 16, "float16"), 8192),
]
EXPERT_FORMATS = [
    (NVFP4, WeightFormat("int4", 32, "bfloat16"), 1),
    (WeightFormat("int4", 32, has_zeros=True), MXFP4, 8192),
]
MATRIX_INSTRUCTION = r"wgmma\.mma_async|tcgen05\.mma(?:\S*block_scale)?|mma\.sync|v_mfma\w+"
ACTIVATION = Activation(1.702, 7.0, 1.0)


class AbsentGpu:
    """Enough of a Triton driver to compile with."""

    def __init__(self, chip):
        self.chip = chip

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        if self.chip.is_amd:
            return GPUTarget("hip", self.chip.arch, 64)
        return GPUTarget("cuda", int(self.chip.arch.removeprefix("sm_")), 32)


def run_attention(ops, num_seqs, query_len, project):
    """A dense layer and a sparse one. `project` gives the fused projection of that many columns."""
    tokens = num_seqs * query_len
    batch = empty_batch(num_seqs, query_len, CONTEXT)
    placement = TokenPlacement(empty(tokens, dtype=torch.int64), empty(tokens, 64))
    for spec in (DENSE, SPARSE):
        cache, norms = ops.new_cache(spec, 16_384), HeadNorms(1e-6, *[empty(128)] * (4 if spec.indexer else 2))
        projected = project(sum(spec.projection_widths))
        queries, index_queries = ops.rope_and_cache(projected, spec, norms, placement, cache)
        if spec.indexer:
            out = ops.sparse_attention(
                queries, ops.select_blocks(index_queries, spec, batch, cache), spec, batch, cache
            )
        else:
            out = ops.attention(queries, spec, batch, cache)
    return out


def run_divided_attention(ops, num_seqs, query_len):
    """Both layers on one of 8 ranks with context parallelism."""
    tokens = num_seqs * query_len
    batch, slots = replace(empty_batch(num_seqs, query_len, CONTEXT), stride=2), empty(tokens, dtype=torch.int64)
    spec = replace(SPARSE, num_heads=8, num_kv_heads=1, indexer=replace(SPARSE.indexer, num_heads=4))
    cache, norms = ops.new_cache(spec, 16_384), HeadNorms(1e-6, *[empty(128)] * 4)
    projected = empty(tokens, sum(spec.projection_widths), dtype=ops.dtype)
    placement = TokenPlacement(slots, empty(tokens, 64))
    _, index_queries = ops.rope_and_cache(projected, spec, norms, placement, cache)
    blocks = merge_candidates(ops.block_candidates(index_queries, spec, replace(batch, stride=8), cache)[None, :, :1])
    queries = empty(tokens, 16, 128, dtype=ops.dtype)
    for selection in (None, blocks):
        ops.partial_attention(queries, replace(spec, num_heads=16), batch, cache, selection)
    ops.merge_attention(empty(2, tokens, 8, 129), empty(8))


def run_quantized_step(ops, num_seqs, query_len):
    """What differs with MXFP8 weights, an fp8 cache, and experts and blocks on other devices."""
    tokens = num_seqs * query_len
    matrix = ops.pack_linear(QuantizedMatrix.empty(MXFP8, PROJECTION, ops.device))
    x = ops.embed(empty(tokens, dtype=torch.int64), matrix).to(ops.dtype)
    ops.linear(x[:num_seqs], matrix)
    run_divided_attention(ops, num_seqs, query_len)
    experts, ids = ops.new_experts(17, HIDDEN, 3072, MXFP8, MXFP8), empty(tokens, 5, dtype=torch.int32)
    ops.moe(x, experts, ids, empty(tokens, 5), ACTIVATION, torch.float32, total_experts=128)


def run_other_formats(ops):
    for form, tokens in PROJECTION_FORMATS:
        matrix = ops.pack_linear(QuantizedMatrix.empty(form, PROJECTION, ops.device))
        ops.linear(ops.embed(empty(tokens, dtype=torch.int64), matrix).to(ops.dtype), matrix)
    for *formats, tokens in EXPERT_FORMATS:
        x, ids = empty(tokens, HIDDEN, dtype=ops.dtype), empty(tokens, 5, dtype=torch.int32)
        ops.moe(x, ops.new_experts(129, HIDDEN, 3072, *formats), ids, empty(tokens, 5), ACTIVATION)


def run_m3_step(ops, num_seqs, query_len):
    head = ops.pack_linear(empty(VOCAB, HIDDEN))
    residual = ops.embed(empty(num_seqs * query_len, dtype=torch.int64), head)
    x = ops.rms_norm(residual, empty(HIDDEN), 1e-6)
    out = run_attention(ops, num_seqs, query_len, lambda n: ops.linear(x, ops.pack_linear(empty(n, HIDDEN))))
    x = ops.rms_norm(residual, empty(HIDDEN), 1e-6, ops.linear(out, ops.pack_linear(empty(HIDDEN, 8192))))
    ops.rms_norm(residual, empty(HIDDEN), 1e-6, empty(8, *x.shape, dtype=x.dtype))
    ops.sum_partials(empty(8, *x.shape, dtype=x.dtype))
    ops.mlp(x, ops.new_experts(1, HIDDEN, 12_288), ACTIVATION)
    router = ops.pack_linear(empty(128, HIDDEN), torch.float32)
    choice = ops.route(x, router, empty(128), Routing(4, "sigmoid", scale=2.0, num_shared=1))
    ops.moe(x, ops.new_experts(129, HIDDEN, 3072), *choice, ACTIVATION)
    logits = ops.linear(x[:num_seqs], head, torch.float32)
    sampling, settings = TritonSampling(), Settings(empty(num_seqs, NUM_COLUMNS, dtype=torch.float64))
    sampling.keep_mask(logits, settings)
    token_ids, _ = sampling.draw(sampling.penalize(logits, settings, logits.int()), settings)
    sampling.logprobs(logits, settings, token_ids, 20)


def describe(kernel):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    constants = {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    pointers = {name for name, kind in kernel.src.signature.items() if str(kind).startswith("*")}
    return {
        "name": kernel.name,
        "code": constants.get("CODE"),
        "group": constants.get("GROUP"),
        "has_e8m0_scales": kernel.src.signature.get("scales") == "*u8",
        "reads_fp8": "*fp8e4nv" in kernel.src.signature.values(),
        "layouts": re.findall(r"^#blocked\d* = (.*)", kernel.asm["ttgir"], re.MULTILINE),
        "norm_inputs": [name for name in ("residual", "hidden_states") if name in pointers],
        "shared_memory_bytes": kernel.metadata.shared,
        "tensor_memory_columns": getattr(kernel.metadata, "tmem_size", None) or 0,
        "matrix_instructions": sorted(set(re.findall(MATRIX_INSTRUCTION, assembly))),
    }


def product_form(name, settings):
    """What decides a product's code. The matrix's size matters only in whether the tiles divide it."""

    def kind(value):
        return getattr(value, "dtype", getattr(getattr(value, "base", None), "dtype", value))

    sizes = {"N": settings["N"] % settings["COLUMNS"] == 0, "K": settings["K"] % settings["DEPTH"] == 0}
    others = {"PART": settings.get("PART") == settings["K"], "num_tokens": None}
    return name, *((key, kind(value)) for key, value in {**settings, **sizes, **others}.items())


def compile_launches(chip):
    """Turn every launch into a compilation for `chip`. Returns the kernels by hash, filled in as they come."""
    kernels, forms, launch = {}, set(), JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        if "WIDE" in kwargs:
            if (form := product_form(self.__name__, kwargs)) in forms:
                return
            forms.add(form)
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentGpu(chip))
    JITFunction.run = compile_only
    return kernels


def main(arch):
    (chip,) = (chip for chip in TARGETS if chip.arch == arch)
    kernels = compile_launches(chip)
    for step in END_STEPS if arch == "sm_103" else STEPS:  # its other tiles are sm_100's
        run_m3_step(TritonOps(torch.device("meta"), torch.bfloat16, chip), *step)
    for step in END_STEPS:
        run_quantized_step(TritonOps(torch.device("meta"), torch.bfloat16, chip, FP8), *step)
    run_other_formats(TritonOps(torch.device("meta"), torch.bfloat16, chip))
    run_families(TritonOps(torch.device("meta"), torch.bfloat16, chip))
    run_towers(TritonOps(torch.device("meta"), torch.bfloat16, chip))
    for kernel in kernels.values():
        print(json.dumps(describe(kernel)))


if __name__ == "__main__":
    main(sys.argv[1])
