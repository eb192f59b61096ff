"""Granite in each weight format on the CPU, beside llama.cpp's: size, distance from float32, speed and memory.

python -m benchmarks.serving.quantization --llama-cpp FOLDER --gguf granite-q8_0.gguf granite-q4_0.gguf

The divergence is KL(float32 || other) of the next-token distribution, on Python's reference manual. As in llama.cpp's
perplexity tool, whose saved distributions are used, the text is cut into contexts and each one's second half counts.
That tool cuts off a distribution's tail, so every row's is cut off alike.

Speed is measured through HTTP, one stream at a time. Each server takes turns with one in BF16, so that a machine whose
speed drifts treats them alike, and a figure is the median of its turns. llama.cpp's own bench tool runs after.
Memory is the peak of all of a server's processes until it is ready. The stored formats are copies made for the run.
"""

import argparse
import shlex
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.harness import four_bit_copies
from benchmarks.harness.divergence import SECTIONS, divergences, next_token_logprobs
from benchmarks.harness.llama_cpp import SAVED_NATS, LlamaCpp
from benchmarks.harness.servers import GB, Server, decode_rate, farspan_command, load, note, prefill_rate, running
from benchmarks.serving.granite import CONTEXT, MODEL, Workload
from farspan.checkpoint.files import resolve_checkpoint
from farspan.kernels.formats.quantize import ON_LOAD
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.startup.load_rank import check_rank, load_rank, rank_backend
from farspan.services.bench import BenchError

TEXT = "\n".join(SECTIONS.values())
TEXT_CONTEXT = 512
SCORED = slice(TEXT_CONTEXT // 2, TEXT_CONTEXT - 1)
WORK = Workload()


class Rates(NamedTuple):
    """Tokens/s."""

    prefill: float
    decode: float


def predict(config: WorkerConfig, contexts: Tensor) -> tuple[int, Tensor]:
    """The weights' bytes, and the log-probabilities at the scored positions."""
    alone = RankInfo(0, 1, 0, 1)
    loaded = load_rank(check_rank(config, rank_backend(config, alone), alone), None)
    logprobs = [next_token_logprobs(loaded.model, tokens)[SCORED].clone() for tokens in contexts]
    return loaded.footprint.weight_bytes, torch.cat(logprobs)


def report_accuracy(plain: WorkerConfig, variants: dict[str, WorkerConfig], peers: list[LlamaCpp], count: int) -> None:
    tokenizer = Tokenizer.from_file(str(resolve_checkpoint(plain.model, weights=False) / "tokenizer.json"))
    contexts = torch.tensor(tokenizer.encode(TEXT).ids).unfold(0, TEXT_CONTEXT, TEXT_CONTEXT)[:count]
    following = contexts[:, 1:][:, SCORED].flatten()
    _, exact = predict(replace(plain, dtype="float32"), contexts)
    print(f"| {len(following):,} tokens | Weights, GB | Mean KL, nats | Median KL | Same top token | Perplexity |")
    print("|---|--:|--:|--:|--:|--:|")

    def report(name: str, weight_bytes: int, logprobs: Tensor) -> None:
        each = divergences(exact, logprobs, SAVED_NATS)
        same = (exact.argmax(dim=1) == logprobs.argmax(dim=1)).float().mean()
        perplexity = torch.nn.functional.nll_loss(logprobs, following).exp()
        print(
            f"| {name} | {weight_bytes / GB:.3f} | {each.mean():.4f} ± {each.std() / len(each) ** 0.5:.4f} "
            f"| {each.median():.5f} | {same:.1%} | {perplexity:.2f} |",
            flush=True,
        )

    for name, config in {"BF16": plain, **variants}.items():
        report(f"Farspan, {name}", *predict(config, contexts))
    for llama in peers:
        tokens, logprobs = llama.logprobs(TEXT, TEXT_CONTEXT, len(contexts))
        if not torch.equal(tokens.long(), contexts):
            raise BenchError(f"{llama.gguf.name} cuts the text into other tokens")
        report(f"llama.cpp, {llama.gguf.stem}", llama.gguf.stat().st_size, logprobs)
    print()


def take_turn(server: Server) -> Rates:
    prefill = load(server.url, 1, WORK.prefill_tokens, 1)
    return Rates(prefill_rate(prefill), decode_rate(load(server.url, 1, WORK.decode_prompt, WORK.decode_tokens)))


def medians(turns: list[Rates]) -> Rates:
    return Rates(*map(statistics.median, zip(*turns, strict=True)))


def speed_row(name: str, turns: list[Rates], plain_turns: list[Rates], start: str = " | ") -> str:
    rates = (f"{own:.1f} ({own / plain:.2f}x)" for own, plain in zip(medians(turns), medians(plain_turns), strict=True))
    return f"| {name} | {' | '.join(rates)} | {start} |"


def started(server: Server) -> str:
    """Warm a server up, and describe its start."""
    start = f"{server.startup_s:.0f} | {server.memory.peak_bytes / GB:.2f}"
    load(server.url, 1, WORK.stream_prompt, 4)
    return start


def serve_command(config: WorkerConfig) -> list[str]:
    flags = ["--quantization", config.quantization] if config.quantization else []
    flags += ["--cpu-instruction-set", config.cpu_instruction_set] if config.cpu_instruction_set else []
    return farspan_command(config.model, "--device", "cpu", "--max-model-len", str(CONTEXT), *flags)


def report_speed(plain: WorkerConfig, commands: dict[str, list[str]], tools: dict[str, LlamaCpp], turns: int) -> None:
    print(
        f"| Tokens/s (over BF16) | Prefill, {WORK.prefill_tokens} tokens | Decode, one stream | Ready, s | Memory, GB |"
    )
    print("|---|--:|--:|--:|--:|")
    with running(serve_command(plain)) as baseline:
        plain_start, plain_turns = started(baseline), []
        for name, command in commands.items():
            note(name)
            with running(command) as server:
                start, own = started(server), []
                for _ in range(turns):
                    own.append(take_turn(server))
                    plain_turns.append(take_turn(baseline))
            print(speed_row(name, own, plain_turns[-turns:], start), flush=True)
    for name, llama in tools.items():
        runs = (
            llama.bench(WORK.prefill_tokens, 1, repeats=turns),
            llama.bench(WORK.decode_prompt, WORK.decode_tokens, repeats=turns),
        )
        own = [Rates(first.prefill_rate, second.decode_rate) for first, second in zip(*runs, strict=True)]
        print(speed_row(f"llama.cpp bench tool, {name}", own, plain_turns), flush=True)
    print(speed_row("Farspan, BF16", plain_turns, plain_turns, plain_start))


def parse_arguments() -> argparse.Namespace:
    formats = [*ON_LOAD, *four_bit_copies.FORMATS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats, help="those in capitals are stored")
    parser.add_argument("--isa", help="the CPU instruction set")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="holds llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the model in Q8_0, Q4_0 or others")
    parser.add_argument("--llama-flags", action="append", metavar="FLAGS", help="repeat it to try several settings")
    parser.add_argument("--vllm", metavar="COMMAND", help="a whole `vllm serve` command, without host and port")
    parser.add_argument("--contexts", type=int, default=8, help="of text, for the divergence")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")
    return args


def main() -> None:
    args = parse_arguments()
    plain = WorkerConfig(args.model, device="cpu", cpu_instruction_set=args.isa)
    settings = [tuple(shlex.split(flags)) for flags in args.llama_flags or ["--flash-attn on"]]
    peers = [LlamaCpp(args.llama_cpp, gguf, flags) for flags in settings for gguf in args.gguf]
    with tempfile.TemporaryDirectory() as scratch:
        variants = {}
        for name in args.formats:
            if name in ON_LOAD:
                variants[f"--quantization {name}"] = replace(plain, quantization=name)
            else:
                copy = four_bit_copies.save_copy(
                    resolve_checkpoint(args.model, weights=True), Path(scratch, name), name
                )
                variants[f"stored {name}"] = replace(plain, model=str(copy))
        if args.only != "speed":
            cached = {"BF16 with the fp8 cache": replace(plain, kv_cache_dtype="fp8")}
            report_accuracy(plain, cached | variants, peers[: len(args.gguf)], args.contexts)
        if args.only != "accuracy":
            tools = {f"{llama.gguf.stem} {shlex.join(llama.flags)}": llama for llama in peers}
            commands = {f"Farspan, {name}": serve_command(config) for name, config in variants.items()}
            commands |= {f"llama.cpp server, {name}": it.server_command(1, CONTEXT) for name, it in tools.items()}
            commands |= {"vLLM": shlex.split(args.vllm)} if args.vllm else {}
            report_speed(plain, commands, tools, args.turns)


if __name__ == "__main__":
    main()
