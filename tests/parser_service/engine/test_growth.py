"""Cost grows linearly. Work is counted, never timed: calls made, characters searched and bytes allocated."""

import json
import sys
import tracemalloc
from collections import Counter

import pytest

from farspan.parser_service import StreamParser
from farspan.parser_service.engine.dialects import DIALECTS
from farspan.parser_service.engine.scanner import NOTHING, Markers, Scanner, scan
from tests.support.parsing import in_pieces, spell, tool

SMALL, FACTOR = 600, 4
TOOLS = [tool("f", s="string", n="number", u=["string", "null"], list="array")]


@pytest.fixture
def work(monkeypatch):
    """Counts the characters that the scanner's patterns pass over."""
    counts = Counter()

    def counted_search(markers):
        def search(text, start=0, stop=sys.maxsize):
            found = vars(markers)["search"](text, start, stop)
            counts["searched"] += (found.end() if found else min(stop, len(text))) - start
            return found

        return search

    counted = property(counted_search, lambda markers, search: vars(markers).update(search=search))
    monkeypatch.setattr(Markers, "search", counted, raising=False)
    return counts


def measure(counts, feed, chunks):
    """Memory is sampled at every call, so that a copy counts even if it is freed at once."""
    counts.clear()
    floor = 0

    def on_call(frame, event, argument):
        nonlocal floor
        if event in ("call", "c_call"):
            now, peak = tracemalloc.get_traced_memory()
            tracemalloc.reset_peak()
            counts["calls"] += 1
            counts["bytes"] += max(0, peak - floor - 256)  # small objects are covered by the count of calls
            floor = now

    tracemalloc.start()
    sys.setprofile(on_call)
    try:
        for chunk in chunks:
            feed(chunk)
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return dict(counts)


def is_linear(small, large, size):
    """Allows a fifth over, and a few passes over the text for costs that only show past some size."""
    return all(
        large[kind] <= 1.2 * FACTOR * small.get(kind, 0) + (8 * size if kind == "bytes" else 0) for kind in large
    )


def outputs(dialect, size):
    grammar = DIALECTS[dialect]
    syntax = grammar.syntax
    opener = syntax.openers[0]
    markers = [*syntax.tags, opener, syntax.closer, grammar.think_closer]

    def call(**arguments):
        return grammar.write_calls([("f", arguments)])

    def fill(unit):
        return unit * (SMALL // len(unit) * size // SMALL)

    near = fill("".join(marker[:-1] for marker in markers))
    yield "near-markers in text", near
    yield "near-markers in a value", call(s=near + ".")
    yield "openers in prose", fill(opener + " a b ")
    yield "escapes", call(s=fill('a "b"\\\n'))
    yield "leading whitespace", fill(" \n")
    yield "whitespace after the opener", call().replace(opener, opener + fill(" \n"))
    yield "whitespace after a call", call().removesuffix(syntax.closer) + fill(" \n") + syntax.closer
    yield "whitespace in a value", call(u=fill(" \n"))
    value_closer = "</arg_value>" if dialect in ("glm", "hy_v3") else "</parameter>"
    yield "whitespace after a closer", call(s=value_closer + fill(" ") + ".")
    yield "key", call(**{fill("k"): "v"})
    yield "name", grammar.write_calls([("n" * (size // 3), {})])
    yield "number", call(n=123).replace("123", fill("7"))
    yield "list", call(list=["abcdefghijklmnopqrstuvwxyz"] * (size // 60))
    yield "undeclared list", call(z=["abcdefghijklmnopqrstuvwxyz"] * (size // 60))
    yield "calls", fill(call(s="a"))
    if dialect == "gemma4":
        yield "bare strings", spell(f"{opener}call:f{{{fill('s:abcdefghijklmn,')}u:¶a¶}}")
        yield "no opener", spell(f"{opener}call:f{{s:{fill('a, ')}b¶}}")
    if dialect == "minimax_m3":
        yield "no opener", spell(f'{opener}§<invoke name="f">§{fill("a")}§</s>§</invoke>')
        yield "children after text", spell(f'{opener}§<invoke name="f">§<s>a{fill("§<b>c§</b>")}§</s>§</invoke>')
        yield "whitespace before a tag", spell(f'{opener}§<invoke name="f">§{fill(" ")}<s>a§</s>§</invoke>')
    if dialect == "openai":
        yield "messages", fill("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b")
        yield "header", opener + fill("to to <|channel|> ")[: size // 2] + "<|message|>"
    if dialect == "llama3_json":
        yield "JSON that is no call", '{"name": "f",' + fill(" ") + fill('"a": {"name": "f"},')
        yield "bare calls", fill(call(s="a").removeprefix(opener) + ";")
    if dialect == "mistral":
        yield "listed calls", opener + "[" + fill('{"name": "f", "arguments": {}, "id": "a1b2c3d4e"},')
    if dialect == "hermes":
        yield "arguments first", opener + json.dumps({"arguments": {"s": fill("a")}, "name": "f"})
        yield "arguments quoted", opener + json.dumps({"name": "f", "arguments": json.dumps({"s": fill("abcdefg\n")})})


@pytest.mark.parametrize("chunk_size", [16, sys.maxsize], ids=["deltas", "one-feed"])
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.slow
def test_work_is_linear_in_the_output(work, dialect, chunk_size):
    def cost(text):
        StreamParser(dialect, TOOLS).feed(text)  # patterns are compiled on first use
        parser = StreamParser(dialect, TOOLS)
        chunks = [*in_pieces(text, chunk_size), None]
        return measure(work, lambda chunk: parser.feed(chunk) if chunk else parser.finish(), chunks)

    for (name, small), (_, large) in zip(outputs(dialect, SMALL), outputs(dialect, FACTOR * SMALL), strict=True):
        costs = cost(small), cost(large)
        assert is_linear(*costs, len(large)), (name, costs)
        assert costs[1]["searched"] <= 4 * len(large), name


def test_the_count_catches_a_reader_that_rereads_its_text(work):
    def cost(size):
        pieces = []

        def reader():
            yield scan(NOTHING, lambda text: pieces.append(text) or len("".join(pieces)))

        return measure(work, Scanner(reader()).feed, in_pieces("a" * size, 16))

    assert not is_linear(cost(SMALL), cost(FACTOR * SMALL), FACTOR * SMALL)
