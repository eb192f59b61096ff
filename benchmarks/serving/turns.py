"""One stream's decode beside llama.cpp's server, in alternating turns, so that both meet the same memory bandwidth.

python -m benchmarks.serving.turns --model MODEL --llama-cpp FOLDER --gguf FILE
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.harness.llama_cpp import LlamaCpp
from benchmarks.harness.servers import decode_rate, farspan_command, load, running
from benchmarks.serving.granite import CONTEXT, MODEL, Workload

TURNS = 9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="holds llama-server")
    parser.add_argument("--gguf", type=Path, required=True)
    args, work = parser.parse_args(), Workload()
    ours = farspan_command(args.model, "--speculative-config", "off")
    theirs = LlamaCpp(args.llama_cpp, args.gguf, ("--flash-attn", "on")).server_command(work.streams, CONTEXT)
    with running(ours) as farspan, running(theirs) as llama:
        urls = farspan.url, llama.url
        _, *turns = (
            [decode_rate(load(url, 1, work.decode_prompt, work.decode_tokens)) for url in urls]
            for _ in range(1 + TURNS)
        )
    our_rate, their_rate = map(statistics.median, zip(*turns, strict=True))
    print(f"Median tokens/s: Farspan {our_rate:.1f}, llama.cpp {their_rate:.1f}, or {our_rate / their_rate:.2f}x")


if __name__ == "__main__":
    main()
