"""Which real schemas are served, whether replies are right, and what a grammar costs its own and other requests.

FILE has a line of JSON for each schema of JSONSchemaBench: {"name", "schema", "tests": [{"valid", "data"}]}.

coverage   Each schema is a response_format, and if its root is an object, a strict forced tool in each dialect. Each
           instance is written as the dialect's template would, and goes through the grammar, the parser and the final
           check. A valid one counts if its keys are listed and in the schema's order, and is allowed if it comes back
           equal. An invalid one is wrong if it comes back equal with no error. No model runs.
speed      `farspan serve` with Granite. The first token with a schema that the server has not seen, against the same
           prompt with none; and one greedy stream's rate with and without a schema, by turns.
isolation  While each of the costliest legal schemas is served, another client sends one-token requests, each with a new
           small schema. Its longest wait is compared with its usual one, and with its longest beside the same request
           with no schema. There are slots for all, so neither waits in the queue. Memory is the peak of all
           services.

python -m benchmarks.serving.structured_output FILE [--parts coverage speed isolation] [--limit N] [--verbose]
"""

import argparse
import json
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness.constrained import Constrained, with_forced_call, with_schema
from benchmarks.harness.servers import GB, HOST, Server, farspan_command, free_port, running
from farspan.model_worker.sampling.grammars.errors import GrammarError
from farspan.parser_service.engine.dialects import DIALECTS
from farspan.parser_service.engine.schema import resolve_ref
from farspan.services.cli.commands.common import DEFAULT_MODEL
from farspan.services.client import Client, RequestError

Case = dict[str, Any]

_PROMPT = "A long story about a lighthouse keeper, as JSON:\n"
_STREAM_TOKENS = 96


def _applying(schema: Any, root: Any, depth: int = 0) -> Iterator[Case]:
    """`schema`, and those that describe the same value, in the document's order."""
    if not isinstance(schema, dict) or depth > 20:
        return
    if "properties" not in schema:
        yield schema
    for keyword, given in schema.items():
        if keyword == "properties":
            yield schema
        elif keyword == "$ref" and str(given).startswith(("#/", "#")[given == "#"]):
            yield from _applying(resolve_ref(root, given), root, depth + 1)
        elif keyword in ("allOf", "anyOf", "oneOf"):
            for branch in given:
                yield from _applying(branch, root, depth + 1)


def _is_in_order(data: Any, schemas: list[Any], root: Any) -> bool:
    nodes = [node for schema in schemas for node in _applying(schema, root)]
    if isinstance(data, list):
        items = [node.get("items") for node in nodes]
        inner = [it for each in items for it in (each if isinstance(each, list) else [each])]
        return all(_is_in_order(item, inner, root) for item in data)
    if not isinstance(data, dict):
        return True
    tables = [node["properties"] for node in nodes if node.get("properties")]
    remaining = iter([key for table in tables for key in table])
    if tables and not all(key in remaining for key in data):
        return False
    others = [
        it for node in nodes for it in (node.get("additionalProperties"), *node.get("patternProperties", {}).values())
    ]
    return all(_is_in_order(it, [t[key] for t in tables if key in t] or others, root) for key, it in data.items())


def _returns(request: Constrained, dialect: str | None, data: Any) -> bool:
    """Whether a model that wants to write `data` has it returned, with no error."""
    text = DIALECTS[dialect].write_calls([("f", data)]) if dialect else json.dumps(data, ensure_ascii=False)
    if not request.allows(text) or (parsed := request.parse(text)).error:
        return False
    return bool(json.loads(parsed.choice.tool_calls[0].arguments_json if dialect else parsed.choice.content) == data)


def coverage(cases: list[Case], verbose: bool) -> None:
    print("| As | Accepted | Valid instances allowed | Invalid instances that end well |\n" + "|---" * 4 + "|")
    for dialect in (None, *DIALECTS):
        counts = Counter[str]()
        for case in cases:
            schema, notes = case["schema"], []
            if dialect and schema.get("type", "object" if "properties" in schema else None) != "object":
                continue
            counts["schemas"] += 1
            try:
                request = (
                    Constrained(with_forced_call(schema), dialect) if dialect else Constrained(with_schema(schema))
                )
            except (RequestError, GrammarError) as error:
                notes.append(str(error))
            else:
                counts["accepted"] += 1
                for number, test in enumerate(case["tests"]):
                    is_valid, data = test["valid"], test["data"]
                    if (dialect and not isinstance(data, dict)) or (
                        is_valid and not _is_in_order(data, [schema], schema)
                    ):
                        continue
                    kind, is_returned = "valid" if is_valid else "invalid", _returns(request, dialect, data)
                    counts.update({kind: 1, f"{kind} returned": is_returned})
                    notes += [f"{kind} instance {number}"] * (is_returned != is_valid)
            if verbose and notes:
                print(f"  {case['name']}: {'; '.join(notes)}")
        pairs = (("accepted", "schemas"), ("valid returned", "valid"), ("invalid returned", "invalid"))
        shares = (f"{counts[a]:,} of {counts[b]:,} ({counts[a] / max(1, counts[b]):.1%})" for a, b in pairs)
        print(f"| {dialect or 'response_format'} | {' | '.join(shares)} |", flush=True)


def _first_token_s(client: Client, **options: Any) -> float:
    began = time.perf_counter()
    client.generate(_PROMPT, max_tokens=1, temperature=0, **options)
    return time.perf_counter() - began


def _rate(client: Client, **options: Any) -> float:
    stream = client.generate_stream(_PROMPT, max_tokens=_STREAM_TOKENS, temperature=0, return_token_ids=True, **options)
    arrivals = [(time.perf_counter(), len(delta.token_ids)) for message in stream for delta in message.choices]
    return sum(count for _, count in arrivals[1:]) / (arrivals[-1][0] - arrivals[0][0])


def speed(client: Client, cases: list[Case]) -> None:
    added_ms = []
    for case in cases:
        try:
            added_ms.append(1000 * (_first_token_s(client, **with_schema(case["schema"])) - _first_token_s(client)))
        except RequestError:
            continue
    added_ms.sort()
    print(f"A new schema adds {statistics.median(added_ms):.1f} ms to the first token at the median, ", end="")
    print(f"{added_ms[len(added_ms) * 9 // 10]:.1f} ms at the 90th percentile, and at most {added_ms[-1]:.0f} ms.")
    item = {
        "properties": {"line": {"type": "string", "maxLength": 2000}, "n": {"type": "integer"}},
        "required": ["line"],
    }
    form = with_schema({"type": "array", "items": item, "minItems": _STREAM_TOKENS})
    ratios = [_rate(client, **form) / _rate(client, ignore_eos=True) for _ in range(min(len(cases), 9))]
    print(f"A constrained stream runs at {statistics.median(ratios):.1%} of a free one's speed, at the median.")


def _optional(count: int) -> Case:
    properties = {f"{secrets.token_hex(2)}_{number}": {"type": "integer"} for number in range(count)}
    return {"properties": properties, "minProperties": 1, "maxProperties": count // 2}


def _costly() -> Iterator[tuple[str, list[Case], int]]:
    """For each: its name, the schemas that are sent together, and n."""
    yield "Two of 600 optional properties", [_optional(600), _optional(600)], 1
    yield "2,048 optional properties", [_optional(2048)], 1
    yield "2,048 optional properties, n = 60", [_optional(2048)], 60
    yield "`^.{1,500}$`, n = 60", [{"pattern": "^.{1,500}$"}], 60
    yield "An ambiguous pattern, n = 60", [{"pattern": "[aeiou ].{200}[a-m].{30}$"}], 60
    yield "An enum of 100,000", [{"enum": [f"name {number}" for number in range(100_000)]}], 1
    patterns = {f"k{number}": {"pattern": f"^(a|b){{{number}}}c", "minLength": 300} for number in range(2048)}
    yield "2,048 patterns", [{"properties": patterns, "required": list(patterns)}], 1


def _longest_wait_s(client: Client, forms: list[Case], n: int) -> float:
    with ThreadPoolExecutor(len(forms)) as threads:
        replies = [threads.submit(client.generate, _PROMPT, max_tokens=8, n=n, seed=0, **form) for form in forms]
        waits_s = [_small_request_s(client)]
        while not all(reply.done() for reply in replies):
            waits_s.append(_small_request_s(client))
        for reply in replies:
            if (error := reply.exception()) and getattr(error, "reason", "") != "invalid_output":
                raise error
    return max(waits_s)


def _small_request_s(client: Client) -> float:
    return _first_token_s(client, **with_schema({"properties": {secrets.token_hex(4): {"type": "string"}}}))


def isolation(client: Client, server: Server) -> None:
    print(f"\nAlone, the other client waits {statistics.median(_small_request_s(client) for _ in range(9)):.2f} s.\n")
    print("| Schema | Longest wait, s | With no schema, s | Peak memory, GB |\n" + "|---" * 4 + "|")
    for name, schemas, n in _costly():
        free_s = _longest_wait_s(client, [{}] * len(schemas), n)
        server.memory.peak_bytes = 0
        wait_s = _longest_wait_s(client, list(map(with_schema, schemas)), n)
        print(f"| {name} | {wait_s:.2f} | {free_s:.2f} | {server.memory.peak_bytes / GB:.1f} |", flush=True)


def main() -> None:
    parts = ("coverage", "speed", "isolation")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--limit", type=int, help="only the first so many schemas")
    parser.add_argument("--verbose", action="store_true", help="name each refused schema and wrong instance")
    args = parser.parse_args()
    cases = [json.loads(line) for line in args.file.read_bytes().splitlines()][: args.limit]
    if "coverage" in args.parts:
        coverage(cases, args.verbose)
    if {"speed", "isolation"} & set(args.parts):
        port = free_port()
        with (
            running(farspan_command(args.model, "--max-num-seqs=128", grpc_port=port)) as server,
            Client(f"{HOST}:{port}", 300) as client,
        ):
            _small_request_s(client)  # loads the vocabulary
            if "speed" in args.parts:
                speed(client, cases)
            if "isolation" in args.parts:
                isolation(client, server)


if __name__ == "__main__":
    main()
