"""Top-p beside a torch sort, its time against batch size, and the whole sampler's.

python -m benchmarks.cpu.top_p --device cpu|cuda
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from farspan.kernels.backend import load_backend
from farspan.kernels.sampling import keep_mask
from farspan.model_worker.sampling import Sampler, SamplingParams

TOP_P = 0.9
KINDS = ("realistic", "bfloat16", "normal", "flat")
SHAPES = {"cpu": (16, 200_064), "cuda": (128, 131_072)}
BATCH_SIZES = (1, 2, 3, 4, 8, 16, 24, 31, 32, 33, 37, 38, 48, 64, 66, 67, 96, 128, 132, 133, 192, 256)
REQUESTS = {
    "greedy": SamplingParams(temperature=0),
    "temperature alone": SamplingParams(),
    "top-p": SamplingParams(temperature=0.8, top_p=TOP_P),
    "top-k and top-p": SamplingParams(top_k=40, top_p=0.95),
    "top-p, penalties": SamplingParams(top_p=TOP_P, repetition_penalty=1.1, frequency_penalty=0.1),
    "top-p, 5 logprobs": SamplingParams(top_p=TOP_P, num_logprobs=5),
}


def make_logits(kind: str, rows: int, vocab_size: int, device: torch.device) -> Tensor:
    """Realistic rows have a Zipf head over a normal tail. Top-p keeps most of a normal or a flat row."""
    logits = torch.randn(rows, vocab_size, device=device)
    if kind == "normal":
        return logits
    if kind == "flat":
        return logits * 0.02
    slopes = torch.linspace(1.0, 2.5, rows, device=device)[torch.randperm(rows), None]
    head = 18 - slopes * torch.arange(1, 501, device=device).log() + 0.3 * logits[:, :500]
    logits = (2 * logits).scatter(1, torch.randint(vocab_size, (rows, 500), device=device), head)
    return logits.bfloat16().float() if kind == "bfloat16" else logits


def sorted_top_p(logits: Tensor) -> Tensor:
    values, order = logits.sort(dim=1, descending=True, stable=True)
    probabilities = values.softmax(1)
    kept = probabilities.cumsum(1) - probabilities < TOP_P
    return torch.empty_like(kept).scatter_(1, order, kept)


def our_top_p(logits: Tensor) -> Tensor:
    return keep_mask(logits, top_p=TOP_P)


def microseconds(function: Callable[[Tensor], object], inputs: Sequence[Tensor], budget_s: float) -> float:
    """The median wall time of a call, host work included. Inputs take turns, so that they do not stay in cache."""
    on_gpu = inputs[0].is_cuda
    calls = 4 * len(inputs) if on_gpu else 1
    function(inputs[0])
    times: list[float] = []
    deadline = time.perf_counter() + budget_s
    while len(times) < 3 or time.perf_counter() < deadline:
        if on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for call in range(calls):
            function(inputs[(len(times) + call) % len(inputs)])
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return 1e6 * statistics.median(times)


def kernel_microseconds(function: Callable[[Tensor], object], inputs: Sequence[Tensor]) -> dict[str, float]:
    """Each GPU kernel's time in a call."""
    calls = 3 * len(inputs)
    function(inputs[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in range(calls):
            function(inputs[call % len(inputs)])
        torch.cuda.synchronize()
    events = (event for event in profile.key_averages() if event.self_device_time_total)
    return {event.key.removesuffix("_kernel")[:12]: event.self_device_time_total / calls for event in events}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    parser.add_argument("--breakdown", action="store_true", help="on a GPU, show each kernel's time")
    args = parser.parse_args()
    device = torch.device(args.device)
    rows, vocab_size = SHAPES[args.device]
    budget_s = 0.03 if args.device == "cuda" else 0.2
    torch.manual_seed(0)

    def batches(kind: str, rows: int) -> list[Tensor]:
        return [make_logits(kind, rows, vocab_size, device) for _ in range(4)]

    def breakdown(function: Callable[[Tensor], object], inputs: Sequence[Tensor]) -> str:
        if not (args.breakdown and args.device == "cuda"):
            return ""
        times = kernel_microseconds(function, inputs)
        return f"  kernels {sum(times.values()):.0f}: " + ", ".join(f"{name} {us:.1f}" for name, us in times.items())

    print(torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    print(f"Top-p {TOP_P} on {rows} x {vocab_size:,} float32 logits, in microseconds")
    print(f"{'logits':<10} {'kept a row':>10} {'torch sort':>10} {'Farspan':>8} {'ratio':>6}")
    for kind in KINDS:
        inputs = batches(kind, rows)
        ours, theirs = microseconds(our_top_p, inputs, budget_s), microseconds(sorted_top_p, inputs, budget_s)
        kept = int(our_top_p(inputs[0]).sum()) // rows
        line = f"{kind:<10} {kept:>10,} {theirs:>10,.0f} {ours:>8,.0f} {theirs / ours:>5.1f}x"
        print(line + breakdown(our_top_p, inputs))

    print(f"\n{'batch':>5} {'time':>8} {'a row':>8}")
    inputs = batches("bfloat16", max(BATCH_SIZES))
    for size in BATCH_SIZES:
        first_rows = [logits[:size] for logits in inputs]
        ours = microseconds(our_top_p, first_rows, budget_s)
        print(f"{size:>5} {ours:>8,.0f} {ours / size:>8.1f}{breakdown(our_top_p, first_rows)}")

    print(f"\nThe whole sampler, {rows} rows")
    inputs = [logits[:rows] for logits in inputs]
    sampler = Sampler(vocab_size, load_backend(device, torch.bfloat16))
    for name, params in REQUESTS.items():
        states = [sampler.start(replace(params, seed=seed), range(1000)) for seed in range(rows)]
        sample = partial(sampler.sample, states=states, positions=[1000] * rows)
        print(f"{name:<18} {microseconds(sample, inputs, budget_s):>8,.0f}{breakdown(sample, inputs)}")


if __name__ == "__main__":
    main()
