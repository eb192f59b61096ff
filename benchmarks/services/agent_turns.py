"""Whether a coding agent keeps its prefix cache in each protocol, and how a turn's cost grows with its history.

`farspan serve` runs a one-layer random model, with Granite's tokenizer. Each turn adds a tool call and a result of 800
words. The hit rate is a turn's cached tokens over the full blocks of the turn before, and the worst of 30 turns is
shown. Cost is the CPU time of the gateway and the preprocessor, in the mean of 30 turns that follow a history of 30
and of 300 turns.

python -m benchmarks.services.agent_turns
"""

import argparse
import json
import tempfile
import urllib.request
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.harness.servers import farspan_command, running
from benchmarks.services.agent_shapes import PROTOCOLS, Protocol
from benchmarks.services.request_shapes import M3_STYLE_TEMPLATE
from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.services.cli.commands.common import DEFAULT_MODEL

NUM_TURNS = 30
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 49_155,
    "max_position_embeddings": 1 << 20,
    "rms_norm_eps": 1e-5,
}


def send(url: str, protocol: Protocol, num_rounds: int) -> tuple[int, int]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url + protocol.route, json.dumps(protocol.body(num_rounds)).encode()) as response:
        return protocol.counts(json.load(response)["usage"])


def worst_hit_rate(url: str, protocol: Protocol) -> float:
    turns = [send(url, protocol, num_rounds) for num_rounds in range(NUM_TURNS + 1)]
    return min(cached / (earlier - earlier % BLOCK_SIZE) for (earlier, _), (_, cached) in pairwise(turns))


def turn_cost(url: str, protocol: Protocol, history: int, services: list[psutil.Process]) -> tuple[int, float]:
    """The history's tokens, and the CPU time of a turn after it."""
    num_tokens, _ = send(url, protocol, history)
    before_s = sum(sum(process.cpu_times()[:2]) for process in services)
    for turn in range(NUM_TURNS):
        send(url, protocol, history + 1 + turn)
    return num_tokens, (sum(sum(process.cpu_times()[:2]) for process in services) - before_s) / NUM_TURNS


def measure(folder: Path, name: str, *flags: str) -> None:
    flags += ("--load-format=dummy", f"--tokenizer={DEFAULT_MODEL}", "--kv-cache-memory-bytes=512M")
    with running(farspan_command(str(folder), *flags)) as server:
        server.memory.stop()
        services = [it for it in server.memory.processes if {"gateway", "preprocessor"} & set(it.cmdline())]
        assert len(services) == 2
        for label, protocol in PROTOCOLS.items():
            hit_rate = worst_hit_rate(server.url, protocol)
            short, long = (turn_cost(server.url, protocol, it, services) for it in (NUM_TURNS, 10 * NUM_TURNS))
            costs = " | ".join(f"{1000 * cost_s:.0f} ms at {tokens:,}" for tokens, cost_s in (short, long))
            print(f"| {name} | {label} | {hit_rate:.1%} | {costs} | {long[1] / short[1]:.1f} |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print("| Template | Protocol | Worst hit rate | After 30 turns | After 300 turns | Growth |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(_CONFIG))
        (folder / "template").write_text(M3_STYLE_TEMPLATE)
        measure(folder, "M3's style", f"--chat-template={folder}/template", "--tool-call-parser=minimax_m3")
        measure(folder, "Granite's")


if __name__ == "__main__":
    main()
