"""Compile, with no GPU, every kernel that M3 launches at its real sizes: `python -m tests.support.triton_compile ARCH`.

The ops run on meta tensors, so each kernel gets the settings that it would launch with. Prints one JSON line a kernel.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from farspan.kernels.backends.triton import TritonOps
from farspan.kernels.sampling.settings import NUM_COLUMNS, Settings
from farspan.kernels.sampling.triton import TritonSampling
from farspan.kernels.specs import (
    Activation,
    AttentionBatch,
    AttentionSpec,
    HeadNorms,
    IndexerSpec,
    Routing,
    TokenPlacement,
)
from farspan.kernels.triton.chip import TARGETS

HIDDEN, VOCAB, CONTEXT = 6144, 200_064, 2**20
SPARSE = AttentionSpec(64, 4, 128, 64, 128**-0.5, IndexerSpec(128, 16))
DENSE = AttentionSpec(64, 4, 128, 64, 128**-0.5)
STEPS = [(1, 1), (32, 1), (64, 1), (256, 1), (2, 4096)]  # sequences, queries in each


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


def run_m3_step(ops, num_seqs, query_len):
    tokens, activation = num_seqs * query_len, Activation(1.702, 7.0, 1.0)

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    head = ops.pack_linear(empty(VOCAB, HIDDEN))
    residual = ops.embed(empty(tokens, dtype=torch.int64), head)
    x = ops.rms_norm(residual, empty(HIDDEN), 1e-6)
    ints = (empty(*shape, dtype=torch.int32) for shape in [(num_seqs + 1,), (num_seqs,), (num_seqs, CONTEXT // 128)])
    batch = AttentionBatch(*ints, query_len, CONTEXT)
    placement = TokenPlacement(empty(tokens, dtype=torch.int64), empty(tokens, 64))
    for spec in (DENSE, SPARSE):
        cache, norms = ops.new_cache(spec, 16_384), HeadNorms(1e-6, *[empty(128)] * (4 if spec.indexer else 2))
        projected = ops.linear(x, ops.pack_linear(empty(sum(spec.projection_widths), HIDDEN)))
        queries, index_queries = ops.rope_and_cache(projected, spec, norms, placement, cache)
        if spec.indexer:
            out = ops.sparse_attention(
                queries, ops.select_blocks(index_queries, spec, batch, cache), spec, batch, cache
            )
        else:
            out = ops.attention(queries, spec, batch, cache)
    x = ops.rms_norm(residual, empty(HIDDEN), 1e-6, ops.linear(out, ops.pack_linear(empty(HIDDEN, 8192))))
    ops.mlp(x, ops.new_experts(1, HIDDEN, 12_288), activation)
    router = ops.pack_linear(empty(128, HIDDEN), torch.float32)
    choice = ops.route(x, router, empty(128), Routing(4, "sigmoid", scale=2.0, num_shared=1))
    ops.moe(x, ops.new_experts(129, HIDDEN, 3072), *choice, activation)
    logits = ops.linear(x[:num_seqs], head, torch.float32)
    sampling, settings = TritonSampling(), Settings(empty(num_seqs, NUM_COLUMNS, dtype=torch.float64))
    sampling.keep_mask(logits, settings)
    token_ids, _ = sampling.draw(sampling.penalize(logits, settings, logits.int()), settings)
    sampling.logprobs(logits, settings, token_ids, 20)


def describe(kernel):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return {
        "name": kernel.name,
        "shared_memory_bytes": kernel.metadata.shared,
        "matrix_instructions": sorted(set(re.findall(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma\w+", assembly))),
    }


def compile_launches(chip):
    """Turn every launch into a compilation for `chip`. Returns the kernels by hash, filled in as they come."""
    kernels, launch = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentGpu(chip))
    JITFunction.run = compile_only
    return kernels


def main(arch):
    (chip,) = (chip for chip in TARGETS if chip.arch == arch)
    kernels = compile_launches(chip)
    for step in STEPS:
        run_m3_step(TritonOps(torch.device("meta"), torch.bfloat16, chip), *step)
    for kernel in kernels.values():
        print(json.dumps(describe(kernel)))


if __name__ == "__main__":
    main(sys.argv[1])
