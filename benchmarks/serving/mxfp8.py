"""Granite in MXFP8 beside BF16 and llama.cpp's Q8_0, on the CPU: weight bytes, speed, and how far the outputs move.

python -m benchmarks.serving.mxfp8 --llama-cpp FOLDER --gguf granite-q8_0.gguf

Speed is measured through HTTP, one stream at a time. All servers are up together and take turns, so that a machine
whose speed drifts treats them alike, and each figure is the median of its turns. llama.cpp's own bench tool runs after.

The divergence is KL(BF16 || other) of the next-token distribution, averaged over every position of a few sections of
Python's reference manual, which ships with the interpreter.
"""

import argparse
import shlex
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.harness.llama_cpp import LlamaCpp
from benchmarks.harness.servers import GB, decode_rate, farspan_command, load, note, prefill_rate, running
from benchmarks.serving.granite import CONTEXT, MODEL, Workload
from farspan.checkpoint.files import resolve_checkpoint
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.layers.base import Layer
from farspan.model_worker.layers.batch import ForwardBatch
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.startup.load_rank import check_rank, load_rank, rank_backend

SECTIONS = ("execmodel", "types", "import", "formatstrings")
SECTION_TOKENS = 384
TURNS = 5
MOST_BYTES, LEAST_SPEED_UP = 0.56, 1.5


class Rates(NamedTuple):
    """Tokens/s."""

    prefill: float
    decode: float


@dataclass(frozen=True, slots=True)
class Predictions:
    weight_bytes: int
    logprobs: Tensor  # [positions, vocabulary]


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Layer):
        yield from tensors_in(list(vars(value).values()))
    elif isinstance(value, tuple | list) or is_dataclass(value):
        parts = value if isinstance(value, tuple | list) else (getattr(value, field.name) for field in fields(value))
        for part in parts:
            yield from tensors_in(part)


def next_token_logprobs(decoder: CausalLM, token_ids: Tensor) -> Tensor:
    length, positions = len(token_ids), torch.arange(len(token_ids))
    pages = torch.arange(-(-length // PAGE_SIZE), dtype=torch.int32)
    attention = AttentionBatch(pages.new_tensor([0, length]), pages.new_tensor([length]), pages[None], length, length)
    hidden = decoder.forward(ForwardBatch(token_ids, positions, positions, attention), decoder.new_caches(len(pages)))
    return decoder.logits(hidden.hidden_states).log_softmax(dim=1)


def predict(config: WorkerConfig, texts: list[Tensor]) -> Predictions:
    alone = RankInfo(0, 1, 0, 1)
    decoder = load_rank(check_rank(config, rank_backend(config, alone), alone), None).model
    held = {tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(decoder)}
    return Predictions(sum(held.values()), torch.cat([next_token_logprobs(decoder, text[:-1]) for text in texts]))


def report_accuracy(model: str) -> None:
    folder = resolve_checkpoint(model, weights=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [torch.tensor(tokenizer.encode(topics[name]).ids[: SECTION_TOKENS + 1]) for name in SECTIONS]
    following, config = torch.cat([text[1:] for text in texts]), WorkerConfig(model, device="cpu")
    variants = {
        "BF16": config,
        "MXFP8": replace(config, quantization="mxfp8"),
        "BF16, fp8 cache": replace(config, kv_cache_dtype="fp8"),
    }
    predictions = {}
    for name, variant in variants.items():
        note(f"{name}: reading {len(following):,} tokens")
        predictions[name] = predict(variant, texts)

    exact = predictions["BF16"]
    print(f"| {len(following):,} tokens | Weights, GB | Mean KL, nats | Median KL | Same top token | Perplexity |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, other in predictions.items():
        divergence = (exact.logprobs.exp() * (exact.logprobs - other.logprobs)).sum(dim=1)
        same = (exact.logprobs.argmax(dim=1) == other.logprobs.argmax(dim=1)).float().mean()
        perplexity = torch.nn.functional.nll_loss(other.logprobs, following).exp()
        print(
            f"| {name} | {other.weight_bytes / GB:.3f} | {divergence.mean():.4f} | {divergence.median():.4f} "
            f"| {same:.1%} | {perplexity:.2f} |"
        )
    ratio = predictions["MXFP8"].weight_bytes / exact.weight_bytes
    print(f"\nMXFP8 holds {ratio:.3f} of BF16's bytes (target: at most {MOST_BYTES}).\n", flush=True)


def median_rates(turns: list[Rates]) -> Rates:
    return Rates(*map(statistics.median, zip(*turns, strict=True)))


def report_speed(model: str, llama: LlamaCpp | None) -> None:
    work, sized = Workload(), ("--device", "cpu", "--max-model-len", str(CONTEXT))
    commands = {
        "Farspan, BF16": farspan_command(model, *sized),
        "Farspan, MXFP8": farspan_command(model, *sized, "--quantization", "mxfp8"),
    }
    if llama:
        commands[f"llama.cpp server, {llama.gguf.stem}"] = llama.server_command(1, CONTEXT)
    turns: dict[str, list[Rates]] = {name: [] for name in commands}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(running(command)) for name, command in commands.items()}
        for name, server in servers.items():
            note(f"{name}: ready in {server.startup_s:.0f} s")
            load(server.url, 1, work.stream_prompt, 4)
        for _ in range(TURNS):
            for name, server in servers.items():
                prefill = load(server.url, 1, work.prefill_tokens, 1)
                decode = load(server.url, 1, work.decode_prompt, work.decode_tokens)
                turns[name].append(Rates(prefill_rate(prefill), decode_rate(decode)))
                note(f"{name}: {turns[name][-1]}")
    if llama:
        prefills = llama.bench(work.prefill_tokens, 1, repeats=TURNS)
        decodes = llama.bench(work.decode_prompt, work.decode_tokens, repeats=TURNS)
        turns[f"llama.cpp bench tool, {llama.gguf.stem}"] = [
            Rates(first.prefill_rate, second.decode_rate) for first, second in zip(prefills, decodes, strict=True)
        ]

    rates = {name: median_rates(measured) for name, measured in turns.items()}
    print(f"| Tokens/s | Prefill, {work.prefill_tokens} tokens | Decode, one stream |\n|---|--:|--:|")
    for name, rate in rates.items():
        print(f"| {name} | {rate.prefill:.1f} | {rate.decode:.1f} |")
    speed_up = rates["Farspan, MXFP8"].decode / rates["Farspan, BF16"].decode
    print(f"\nMXFP8 decodes {speed_up:.2f}x as fast as BF16 (target: at least {LEAST_SPEED_UP}x).")
    if llama:
        print(f"{llama.gguf.name} is {llama.gguf.stat().st_size / GB:.3f} GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="holds llama-server and llama-batched-bench")
    parser.add_argument("--gguf", type=Path, help="the model in Q8_0")
    parser.add_argument("--llama-flags", default="--flash-attn on", metavar="FLAGS")
    parser.add_argument("--only", choices=["accuracy", "speed"])
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")
    if args.only != "speed":
        report_accuracy(args.model)
    if args.only != "accuracy":
        flags = tuple(shlex.split(args.llama_flags))
        report_speed(args.model, LlamaCpp(args.llama_cpp, args.gguf, flags) if args.gguf else None)


if __name__ == "__main__":
    main()
