"""Speculation beside plain decoding, through HTTP, with one stream. Every reply must be the same text.

    python -m benchmarks.serving.speculation --draft FOLDER

Both servers stay up and take turns on each prompt, so a drift in the machine's speed falls on both. A rate counts the
tokens after each reply's first. `--draft` is one for SmolLM2, trained on `benchmarks.serving.draft_prompts`.
"""

import argparse
import http.client
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness.servers import farspan_command, note, running
from benchmarks.serving.draft_prompts import UNSEEN, split_prompts
from benchmarks.serving.granite import MODEL as GRANITE
from farspan.services.bench import BenchError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILE = '''\
import json
from pathlib import Path


def load_orders(path):
    """Read the orders from a JSON file."""
    orders = json.loads(Path(path).read_text())
    return [order for order in orders if order["status"] != "cancelled"]


def order_total(order):
    subtotal = sum(line["price"] * line["quantity"] for line in order["lines"])
    discount = subtotal * order.get("discount", 0)
    return round(subtotal - discount + order["shipping"], 2)


def largest_order(orders):
    return max(orders, key=order_total)


def print_report(path):
    orders = load_orders(path)
    for order in sorted(orders, key=order_total, reverse=True):
        print(f"{order['id']:>8}  {order['customer']:<20}  {order_total(order):>10.2f}")
    print("Largest:", largest_order(orders)["id"])
'''
_OLD, _NEW = "order_total", "amount_due"
_RENAME = (
    f"```python\n{_FILE}```\n\nRewrite this whole file with the function `{_OLD}` renamed to `{_NEW}`, "
    "in its definition and in every call."
)


@dataclass(slots=True)
class Tally:
    seconds: float = 0.0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    replies: list[str] = field(default_factory=list)

    def ask(self, url: str, prompt: str, settings: dict[str, Any]) -> None:
        body = {"messages": [{"role": "user", "content": prompt}], "stream": True, **settings}
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body | {"stream_options": {"include_usage": True}})
        )
        events = [(time.perf_counter(), line) for line in connection.getresponse() if line.startswith(b"data: {")]
        chunks = [(moment, json.loads(line[6:])) for moment, line in events]
        if not chunks or not (usage := chunks[-1][1].get("usage")):
            raise BenchError(f"{url} did not finish a reply: {chunks[-1:]}")
        texts = [(moment, choice["delta"].get("content")) for moment, chunk in chunks for choice in chunk["choices"]]
        details = usage.get("completion_tokens_details") or {}
        self.seconds += chunks[-1][0] - next(moment for moment, text in texts if text)
        self.tokens += usage["completion_tokens"] - 1
        self.accepted += details.get("accepted_prediction_tokens", 0)
        self.drafted += details.get("accepted_prediction_tokens", 0) + details.get("rejected_prediction_tokens", 0)
        self.replies.append("".join(text or "" for _, text in texts))


Work = tuple[str, str, Sequence[str], dict[str, Any]]  # its name, its target, the prompts and their settings


def compare(model: str, config: dict[str, Any], works: Sequence[Work]) -> None:
    note(f"{model} with {json.dumps(config)}")
    with (
        running(farspan_command(model)) as plain,
        running(farspan_command(model, f"--speculative-config={json.dumps(config)}")) as drafting,
    ):
        for server in (plain, drafting):
            Tally().ask(server.url, "Count to twenty.", {"max_tokens": 32})
        for name, target, prompts, settings in works:
            before, after = Tally(), Tally()
            for number, prompt in enumerate(prompts):
                for tally, server in [(before, plain), (after, drafting)][:: -1 if number % 2 else 1]:
                    tally.ask(server.url, prompt, settings)
            if before.replies != after.replies:
                raise BenchError(f"{name}: speculation changed a reply")
            if _RENAME in prompts and (_OLD in after.replies[0] or after.replies[0].count(_NEW) < _FILE.count(_OLD)):
                raise BenchError(f"{name}: the model did not make the edit, and a plain copy would flatter the lookup")
            rates = [tally.tokens / tally.seconds for tally in (before, after)]
            print(
                f"{name}: {rates[0]:.1f} to {rates[1]:.1f} tokens/s, {rates[1] / rates[0]:.2f}x; "
                f"{after.tokens / (after.tokens - after.accepted):.2f} tokens a step; "
                f"{after.accepted} of {after.drafted} accepted, in {after.tokens} tokens ({target})",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draft", type=Path, help="an EAGLE3 draft for SmolLM2; unset skips EAGLE3")
    parser.add_argument("--skip-ngram", action="store_true")
    args = parser.parse_args()
    greedy, sampled = {"temperature": 0, "max_tokens": 128}, {"temperature": 0.7, "seed": 1, "max_tokens": 128}
    if args.draft:
        works: list[Work] = [
            ("EAGLE3, held-out prompts", "targets: 1.3x, 1.8 a step", split_prompts()[1], greedy),
            ("EAGLE3, other tasks and subjects", "the same", UNSEEN, greedy),
            ("EAGLE3, held-out prompts at temperature 0.7", "no target", split_prompts()[1][::2], sampled),
        ]
        compare(SMOL, {"method": "eagle3", "model": str(args.draft)}, works)
    if not args.skip_ngram:
        works = [
            ("N-gram, a file with a rename", "target: 1.5x", [_RENAME] * 2, greedy | {"max_tokens": 240}),
            ("N-gram, prose", "a default needs 0.98x", UNSEEN * 2, sampled | {"max_tokens": 64}),
        ]
        compare(GRANITE, {"method": "ngram"}, works)


if __name__ == "__main__":
    main()
