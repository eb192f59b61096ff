"""Each CPU kernel's speed, as a fraction of what the machine's arithmetic and memory allow.

python -m benchmarks.cpu.kernels [--dtype float32] [--isa NAME] [--threads N] [--only WORD]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.cpu.workloads import GRANITE, M3, M3_GROUP, Step, Work, granite_moe, linear
from benchmarks.harness.limits import measure_limits
from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets


def cases(ops: CpuOps) -> Iterator[tuple[str, Callable[[], Work]]]:
    for rows in (1, 2, 4, 8, 16, 512):
        yield f"linear {rows} x 1024 x 2048", partial(linear, ops, rows, 1024, 2048)
    for rows in (1, 512):
        yield f"linear {rows} x 8192 x 1024", partial(linear, ops, rows, 8192, 1024)
    for tokens in (1, 16, 512):
        yield f"Granite experts, {tokens} tokens", partial(granite_moe, ops, tokens)
    yield "Granite attention, prefill of 512", Step(ops, GRANITE, 512, 512).attention
    yield "Granite attention, 16 decodes at 160", Step(ops, GRANITE, 160, 1, 16).attention
    yield "Granite attention, decode at 4K", Step(ops, GRANITE, 4096, 1).attention
    yield "M3 attention, 128 queries at 4K", Step(ops, M3, 4096, 128).attention
    yield "M3 selection, 512 queries at 16K", Step(ops, M3, 16384, 512).selection
    yield "M3 selection, decode at 16K", Step(ops, M3, 16384, 1).selection
    yield "M3 sparse attention, 256 queries at 16K", Step(ops, M3, 16384, 256).sparse_attention
    yield "M3 sparse attention, decode at 16K", Step(ops, M3, 16384, 1).sparse_attention
    yield "One-group selection, 512 queries at 256K", Step(ops, M3_GROUP, 1 << 18, 512).selection
    yield "One-group sparse attention, 512 at 256K", Step(ops, M3_GROUP, 1 << 18, 512).sparse_attention


def backend_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--isa", choices=available_instruction_sets())
    parser.add_argument("--threads", type=int)
    return parser


def main() -> None:
    parser = backend_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names hold one of these")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ops = CpuOps(getattr(torch, options.dtype), options.isa, options.threads)
    limits = measure_limits(ops.dtype, options.isa, options.threads)
    print(f"{ops.name}, {options.dtype}: at most {limits}\n")
    print("| Kernel | ms | GFLOP/s | GB/s | Share of the limit |\n|---|--:|--:|--:|--:|")
    for name, prepare in cases(ops):
        if any(word in name for word in options.only):
            work = prepare()
            seconds = work.seconds(0.4)
            rates = f"{work.flop / seconds / 1e9:.0f} | {work.bytes / seconds / 1e9:.1f}"
            share = limits.seconds(work.flop, work.bytes, work.pairs) / seconds
            print(f"| {name} | {seconds * 1e3:.3f} | {rates} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
