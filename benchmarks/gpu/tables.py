"""The GPU's benchmarks: `python -m benchmarks.gpu.tables TABLE`. A missed target fails nothing, since cards differ."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain

import torch

from benchmarks.cpu import top_p
from benchmarks.gpu import attention, engine, offload, products
from benchmarks.gpu.sizes import sized
from benchmarks.gpu.timing import Ceilings, Result
from farspan.kernels.backend import load_backend, resolve_device


def measure_top_p(device: torch.device) -> Iterator[Result]:
    rows, vocab_size = sized(top_p.SHAPES["cuda"], (2, 1000))
    for kind in sized(top_p.KINDS, top_p.KINDS[:1]):
        inputs = [top_p.make_logits(kind, rows, vocab_size, device) for _ in range(sized(4, 1))]
        ours, theirs = (top_p.microseconds(method, inputs, 0.1) for method in (top_p.our_top_p, top_p.sorted_top_p))
        detail = f"{ours:.0f} us, torch sort {theirs:.0f} us"
        yield Result(f"Top-p, {rows} x {vocab_size:,}, {kind} logits", detail, theirs / ours, "x", 15)


def kernels() -> Iterator[Result]:
    ops, ceilings = load_backend(resolve_device("cuda"), torch.bfloat16), Ceilings.measure()
    print(f"Copy {ceilings.bytes_per_s / 1e12:.2f} TB/s, dense product {ceilings.flops / 1e12:.0f} TFLOP/s")
    return chain(measure_top_p(ops.device), products.measure(ops, ceilings), attention.measure(ops, ceilings))


TABLES = {"kernels": kernels, "engine": engine.measure, "offload": offload.measure}


def row(result: Result) -> str:
    ratio = f"{result.ratio:.{2 if result.unit == 'x' else 0}f}{result.unit}"
    verdict = ""
    if result.target is not None:
        verdict = f"{'meets' if result.ratio >= result.target else 'MISSES'} {result.target:g}{result.unit}"
    return f"{result.what:<44} {ratio:>7}  {verdict:<12} {result.detail}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--log", type=argparse.FileType("a", bufsize=1), help="gets a line of JSON for each row")
    args = parser.parse_args()
    torch.manual_seed(0)
    for result in TABLES[args.table]():
        print(row(result), flush=True)
        if args.log:
            print(json.dumps(asdict(result)), file=args.log)


if __name__ == "__main__":
    main()
