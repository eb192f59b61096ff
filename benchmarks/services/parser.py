"""The stream parser's cost a delta from 1 KB to 1 MB, and one 16 KB call beside vLLM's parsers.

python -m benchmarks.services.parser [--peer-python PATH]

Costs are CPU time, the best of a few rounds. The curves leave out a call's fixed cost, that of the same call with an
empty value, since it would hide growth behind the small sizes. The comparison counts the whole call.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.services.parser_peer import REPEATS as PEER_REPEATS
from farspan.parser_service import StreamParser, ToolCallArguments
from farspan.parser_service.engine.dialects import DIALECTS

DELTA_CHARS = 4
SIZES = (2**10, 2**14, 2**17, 2**20)
PEER_SIZE = 2**14
PEER_NAMES = {"glm": "glm47"}
# The others are left out: vLLM's parsers for them use their models' tokenizers.
PEER_DIALECTS = [name for name in DIALECTS if name not in ("openai", "llama3_json", "mistral", "hy_v3")]
_ROUND_CHARS = 2**17  # a smaller call is repeated up to this much text
_STRING = {"type": "string"}
_SCHEMA = {"type": "object", "properties": {"path": _STRING, "content": _STRING}}
TOOLS = [{"type": "function", "function": {"name": "write_file", "parameters": _SCHEMA}}]

CODE = (
    "def clamp(values, low, high):\n"
    '    """Keeps each value within [low, high]."""\n'
    "    return [low if v < low else min(v, high) for v in values]\n\n"
)
VALUE_CLOSERS = {
    "minimax_m3": "]<]minimax[>[",
    "minimax_m2": "</parameter>",
    "glm": "</arg_value>",
    "gemma4": '<|"|>',
    "qwen3_xml": "</parameter>",
    "mimo": "</parameter>",
    "hermes": "</tool_call>",
    "granite": "<|tool_call|>",
    "openai": "<|end|>",
    "llama3_json": "<|python_tag|>",
    "mistral": "[TOOL_CALLS]",
    "hy_v3": "</arg_value>",
}


def _repeat(unit: str, size: int) -> str:
    return (unit * (size // len(unit) + 1))[:size]


def _whitespace(dialect: str, size: int) -> str:
    """After a closer where the dialect has one that needs confirming, so that the whole run is held back."""
    closer = VALUE_CLOSERS[dialect]
    return (closer if closer.startswith("</") else "") + " " * size + "."


WORKLOADS: dict[str, Callable[[str, int], str]] = {
    "code": lambda dialect, size: _repeat(CODE, size),
    "whitespace": _whitespace,
    "near-markers": lambda dialect, size: _repeat(VALUE_CLOSERS[dialect][:-1], size) + ".",
}


def make_deltas(dialect: str, content: str) -> list[str]:
    """One call in deltas, checked to parse back to `content`."""
    arguments = {"path": "clamp.py", "content": content}
    text = DIALECTS[dialect].write_calls([("write_file", arguments)])
    events = StreamParser(dialect, TOOLS).feed(text)
    if json.loads("".join(event.text for event in events if isinstance(event, ToolCallArguments))) != arguments:
        raise SystemExit(f"{dialect} did not parse its own call")
    return [text[start : start + DELTA_CHARS] for start in range(0, len(text), DELTA_CHARS)]


def call_seconds(dialect: str, deltas: list[str]) -> float:
    parsers = [StreamParser(dialect, TOOLS) for _ in range(min(128, _ROUND_CHARS // DELTA_CHARS // len(deltas) + 1))]
    start = time.process_time()
    for parser in parsers:
        for delta in deltas:
            parser.feed(delta)
        parser.finish()
    return (time.process_time() - start) / len(parsers)


def measure_curve(dialect: str, workload: str, rounds: int) -> list[float]:
    """Microseconds a delta at each size. Rounds go through all the sizes, so that drift hits them alike."""
    calls = [make_deltas(dialect, WORKLOADS[workload](dialect, size)) for size in (0, *SIZES)]
    timings = [[call_seconds(dialect, deltas) for deltas in calls] for _ in range(rounds)]
    fixed, *best = map(min, zip(*timings, strict=True))
    return [(s - fixed) / (len(deltas) - len(calls[0])) * 1e6 for s, deltas in zip(best, calls[1:], strict=True)]


def _label(size: int) -> str:
    return f"{size // 2**20} MB" if size >= 2**20 else f"{size // 2**10} KB"


def plot(curves: dict[tuple[str, str], list[float]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(WORKLOADS), sharey=True), WORKLOADS, strict=True):
        for dialect in DIALECTS:
            axes.plot(SIZES, curves[dialect, workload], marker=".", label=dialect)
        axes.set(title=workload, xscale="log", xlabel="Length of the argument")
        axes.set_xticks(SIZES, list(map(_label, SIZES)))
        axes.minorticks_off()
    figure.axes[0].set(ylabel=f"µs a {DELTA_CHARS}-character delta", ylim=(0, 1.2 * max(map(max, curves.values()))))
    figure.axes[-1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "farspan"}):
        figure.savefig(path, metadata={"Date": None})


def report_curves(rounds: int, path: Path) -> None:
    print(f"| µs a delta | Value | {' | '.join(map(_label, SIZES))} | Most / least |")
    print("|---" * (len(SIZES) + 3) + "|")
    curves = {}
    for workload in WORKLOADS:
        for dialect in DIALECTS:
            costs = curves[dialect, workload] = measure_curve(dialect, workload, rounds)
            cells = " | ".join(f"{cost:.2f}" for cost in (*costs, max(costs) / min(costs)))
            print(f"| {dialect} | {workload} | {cells} |", flush=True)
    plot(curves, path)


def _gives(arguments: str, content: str) -> bool:
    try:
        return bool(json.loads(arguments)["content"].strip() == content.strip())
    except (ValueError, KeyError):
        return False


def report_comparison(peer_python: Path) -> None:
    content = _repeat(CODE, PEER_SIZE)
    calls = {dialect: make_deltas(dialect, content) for dialect in PEER_DIALECTS}
    jobs = [{"parser": PEER_NAMES.get(name, name), "tools": TOOLS, "deltas": deltas} for name, deltas in calls.items()]
    command = [str(peer_python), "-P", str(Path(__file__).with_name("parser_peer.py"))]
    output = subprocess.run(command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True).stdout
    peer = json.loads(output.splitlines()[-1])
    print(f"\n| One call of {_label(PEER_SIZE)} | Farspan, ms | vLLM {peer['version']}, ms | Ratio |")
    print("|---" * 4 + "|")
    rounds = [
        {dialect: call_seconds(dialect, deltas) for dialect, deltas in calls.items()} for _ in range(PEER_REPEATS)
    ]
    for dialect, result in zip(calls, peer["results"], strict=True):
        ours, theirs = min(seconds[dialect] for seconds in rounds), result["seconds"]
        over = "over " if result["arguments"] is None else ""  # it was stopped
        note = "" if over or _gives(result["arguments"], content) else " (wrong arguments)"
        print(f"| {dialect} | {ours * 1e3:.1f} | {over}{theirs * 1e3:.1f}{note} | {over}{theirs / ours:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", type=Path, help="a Python interpreter that can import vllm")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[2] / "docs" / "img" / "parser_curve.svg")
    options = parser.parse_args()
    report_curves(options.rounds, options.plot)
    if options.peer_python:
        report_comparison(options.peer_python)


if __name__ == "__main__":
    main()
