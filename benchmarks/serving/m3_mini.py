"""m3-mini's prefill of a long prompt, and its decode at that depth, beside llama.cpp.

python -m benchmarks.serving.m3_mini --model FOLDER --llama-cpp FOLDER --gguf FILE

Farspan is timed through HTTP, and llama.cpp by its own tool. The GGUF is converted from the same checkpoint. Each of
Farspan's rows is followed by its share of the machine's limit, which `cpu_bounds` measures just before it.
"""

import argparse
import shlex
from pathlib import Path

from benchmarks.harness.llama_cpp import LlamaCpp
from benchmarks.harness.roofline import add_farspan_arguments, farspan_flags, measure_bound, shares_row
from benchmarks.harness.servers import decode_rate, farspan_command, load, note, prefill_rate, running

CONFIG = Path(__file__).parents[1] / "models" / "m3-mini"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", metavar="FOLDER", help="a checkpoint with a tokenizer; by default, dummy weights")
    add_farspan_arguments(parser)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="holds llama-batched-bench")
    parser.add_argument("--gguf", type=Path, help="the model in BF16 or F16, whichever llama.cpp runs faster")
    parser.add_argument("--llama-flags", default="", metavar="FLAGS")
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--decode-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3, help="of Farspan's run; the median counts")
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")

    model = [args.model] if args.model else [str(CONFIG), "--load-format=dummy", f"--tokenizer={TOKENIZER}"]
    context = f"--max-model-len={max(args.tokens, 256) + args.decode_tokens}"
    rows, runs, steps = [], [], args.decode_tokens - 1
    for isa in args.isa:
        note(f"Farspan, {isa}")
        bound = None if args.farspan_flags else measure_bound(model[0], isa)
        with running(farspan_command(*model, context, *farspan_flags(args, isa))) as server:
            load(server.url, 1, 256, 2)
            result = load(server.url, args.repeats, args.tokens, args.decode_tokens)
        prefill, decode = prefill_rate(result), decode_rate(result)
        runs.append((prefill, decode))
        rows.append(f"| Farspan, {isa} | {prefill:.1f} | {decode:.1f} |")
        if bound:
            most = args.tokens / bound.prefill_s(args.tokens), steps / bound.decode_s(args.tokens, steps)
            rows.append(shares_row(bound, runs[-1], most))
    prefill, decode = runs[0]
    print(f"| Tokens/s | Prefill, {args.tokens:,} tokens | Decode at that depth |\n|---|--:|--:|")
    print(*rows, sep="\n", flush=True)
    if args.llama_cpp:
        note("llama.cpp, which takes minutes at full size")
        # Without flash attention llama.cpp runs this model with dense attention, which is another computation.
        llama = LlamaCpp(args.llama_cpp, args.gguf, ("--flash-attn", "on", *shlex.split(args.llama_flags)))
        [peer] = llama.bench(args.tokens, args.decode_tokens)
        print(f"| llama.cpp | {peer.prefill_rate:.1f} | {peer.decode_rate:.1f} |")
        print(f"| Ratio | {prefill / peer.prefill_rate:.2f}x | {decode / peer.decode_rate:.2f}x |")


if __name__ == "__main__":
    main()
