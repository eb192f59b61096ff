"""Granite through HTTP, beside vLLM, llama.cpp and transformers. One runs at a time; peers left out are skipped.

python -m benchmarks.serving.granite --vllm PROGRAM --llama-cpp FOLDER --gguf FILE --transformers bfloat16

Each of Farspan's rows is followed by its share of the machine's limit, which `cpu_bounds` measures just before it.
"""

import argparse
import json
import multiprocessing
import shlex
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.llama_cpp import LlamaCpp
from benchmarks.harness.roofline import (
    Bound,
    add_farspan_arguments,
    farspan_flags,
    measure_bound,
    model_folder,
    shares_row,
)
from benchmarks.harness.servers import GB, decode_rate, farspan_command, load, note, prefill_rate, running
from farspan.kernels.specs import PAGE_SIZE
from farspan.services.bench import BenchError

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT = 768  # tokens a stream, for servers that must be told


class Rates(NamedTuple):
    """Tokens/s."""

    prefill: float
    decode: float
    streams: float  # output over wall time


@dataclass(frozen=True, slots=True)
class Workload:
    prefill_tokens: int = 512
    prefill_repeats: int = 3
    decode_prompt: int = 16
    decode_tokens: int = 64
    decode_repeats: int = 3
    streams: int = 16
    stream_prompt: int = 128
    stream_tokens: int = 64

    def most_cached_tokens(self) -> int:
        """The most KV that is in use at once, in whole pages. Finished prompts that stay cached are not in use."""
        pages = -(-(self.stream_prompt + self.stream_tokens) // PAGE_SIZE)
        return max(self.streams * pages * PAGE_SIZE, self.prefill_tokens)


SMALL = Workload(32, 1, 8, 4, 1, 2, 8, 4)


def measure_url(url: str, work: Workload) -> Rates:
    load(url, 1, work.prefill_tokens, 4)  # warm-ups, with the shapes that follow
    load(url, work.streams, 8, 4, work.streams)
    prefill = load(url, work.prefill_repeats, work.prefill_tokens, 1)
    decode = load(url, work.decode_repeats, work.decode_prompt, work.decode_tokens)
    streams = load(url, work.streams, work.stream_prompt, work.stream_tokens, work.streams)
    return Rates(prefill_rate(prefill), decode_rate(decode), streams.output_tokens_per_s)


def best_possible(bound: Bound, work: Workload) -> Rates:
    streams_s = bound.prefill_s(work.stream_prompt, work.streams)
    streams_s += bound.decode_s(work.stream_prompt, work.stream_tokens - 1, work.streams)
    return Rates(
        work.prefill_tokens / bound.prefill_s(work.prefill_tokens),
        (work.decode_tokens - 1) / bound.decode_s(work.decode_prompt, work.decode_tokens - 1),
        work.streams * work.stream_tokens / streams_s,
    )


def rates_row(name: str, rates: Rates) -> str:
    return f"| {name.strip()} | " + " | ".join(f"{rate:.1f}" for rate in rates) + " |"


def measure_server(command: list[str], work: Workload) -> Rates:
    with running(command) as server:
        note(f"ready in {server.startup_s:.0f} s")
        return measure_url(server.url, work)


def measure_llama_tool(llama: LlamaCpp, work: Workload) -> Rates:
    prefill = llama.bench(work.prefill_tokens, 1, repeats=work.prefill_repeats)
    decode = llama.bench(work.decode_prompt, work.decode_tokens, repeats=work.decode_repeats)
    [streams] = llama.bench(work.stream_prompt, work.stream_tokens, work.streams)
    return Rates(
        statistics.median(run.prefill_rate for run in prefill),
        statistics.median(run.decode_rate for run in decode),
        streams.output_rate,
    )


def measure_transformers(model: str, dtype: str, work: Workload) -> Rates:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # so that its threads end with it
        return process.submit(_generate, model, dtype, work).result()


def _generate(name: str, dtype: str, work: Workload) -> Rates:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))

    def seconds(streams: int, tokens_in: int, tokens_out: int) -> float:
        prompts = torch.randint(1000, 40_000, (streams, tokens_in))
        lengths = {"min_new_tokens": tokens_out, "max_new_tokens": tokens_out}
        start = time.perf_counter()
        model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)
        return time.perf_counter() - start

    seconds(1, work.prefill_tokens, 2)
    prefill_s = statistics.median(seconds(1, work.prefill_tokens, 1) for _ in range(work.prefill_repeats))
    decode_s = seconds(1, work.decode_prompt, work.decode_tokens) - seconds(1, work.decode_prompt, 1)
    streams_s = seconds(work.streams, work.stream_prompt, work.stream_tokens)
    return Rates(
        work.prefill_tokens / prefill_s,
        (work.decode_tokens - 1) / decode_s,
        work.streams * work.stream_tokens / streams_s,
    )


def weight_and_kv_bytes(model: str, tokens: int) -> tuple[int, int]:
    folder = model_folder(model)
    config = json.loads((folder / "config.json").read_text())
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    token_bytes = 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")), tokens * token_bytes


def peers_of(args: argparse.Namespace, work: Workload) -> dict[str, Callable[[], Rates]]:
    peers: dict[str, Callable[[], Rates]] = {}
    if args.vllm:
        for dtype in args.vllm_dtype:
            flags = ["--dtype", dtype, "--max-model-len", str(CONTEXT), *shlex.split(args.vllm_flags)]
            peers[f"vLLM, {dtype}"] = partial(measure_server, [args.vllm, "serve", args.model, *flags], work)
    if args.llama_cpp:
        for flags in args.llama_flags or [""]:
            llama = LlamaCpp(args.llama_cpp, args.gguf, tuple(shlex.split(flags)))
            peers[f"llama.cpp server, {args.gguf.stem} {flags}"] = partial(
                measure_server, llama.server_command(work.streams, CONTEXT), work
            )
            peers[f"llama.cpp bench tool, {args.gguf.stem} {flags}"] = partial(measure_llama_tool, llama, work)
    for dtype in args.transformers:
        peers[f"transformers, {dtype}"] = partial(measure_transformers, args.model, dtype, work)
    for url in args.url:
        peers[url] = partial(measure_url, url, work)
    return peers


def parse_arguments() -> argparse.Namespace:
    dtypes = ("bfloat16", "float16", "float32")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    add_farspan_arguments(parser)
    parser.add_argument("--vllm", metavar="PROGRAM", help="vLLM's command, or a script that sets it up and runs it")
    parser.add_argument("--vllm-dtype", nargs="+", choices=dtypes, default=["bfloat16"], help="a row for each")
    parser.add_argument("--vllm-flags", default="", metavar="FLAGS")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="holds llama-server and llama-batched-bench")
    parser.add_argument("--gguf", type=Path, help="the model in BF16 or F16, whichever llama.cpp runs faster")
    parser.add_argument("--llama-flags", action="append", metavar="FLAGS", help="repeat it to try several settings")
    parser.add_argument("--transformers", nargs="+", choices=dtypes, default=[], help="a row for each")
    parser.add_argument("--url", action="append", default=[], help="a peer that is already running")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the set-up")
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")
    return args


def main() -> None:
    args = parse_arguments()
    work = SMALL if args.small else Workload()
    rows, runs = [], []
    for isa in args.isa:
        note(f"Farspan, {isa}")
        bound = None if args.farspan_flags else measure_bound(args.model, isa)
        with running(farspan_command(args.model, *farspan_flags(args, isa))) as server:
            rates = measure_url(server.url, work)
        note(str(rates))
        runs.append((server, rates))
        rows.append(rates_row(f"Farspan, {isa}", rates))
        if bound:
            rows.append(shares_row(bound, rates, best_possible(bound, work)))
    server, ours = runs[0]
    peers, failed = {}, []
    for name, measure in peers_of(args, work).items():
        note(name)
        try:
            peers[name] = measure()
            note(str(peers[name]))
        except BenchError as error:
            note(str(error))
            failed.append(name)

    streams = f"{work.streams} streams of {work.stream_prompt} in, {work.stream_tokens} out"
    print(f"| Tokens/s | Prefill, {work.prefill_tokens} tokens | Decode, one stream | {streams} |")
    print("|---|--:|--:|--:|")
    print(*rows, *(rates_row(name, rates) for name, rates in peers.items()), sep="\n")
    if peers:
        ratios = (rate / max(rates[column] for rates in peers.values()) for column, rate in enumerate(ours))
        print("| Farspan over the best peer | " + " | ".join(f"{ratio:.2f}x" for ratio in ratios) + " |")
    weights, kv = weight_and_kv_bytes(args.model, work.most_cached_tokens())
    print(f"\nFarspan was ready in {server.startup_s:.1f} s.")
    print(
        f"Its processes held at most {server.memory.peak_bytes / GB:.2f} GB. The bound is "
        f"{(1.2 * weights + kv) / GB + 1:.2f} GB: 1.2 x {weights / GB:.2f} of weights + {kv / GB:.2f} of KV + 1."
    )
    if failed:
        raise SystemExit(f"The ratios leave out peers that failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
