"""The cases in cases.jsonl, whose expected values are model-labelled."""

import json
import random
from pathlib import Path

import pytest

from tests.support.parsing import at_random, in_pieces, parse, strict

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_bytes().splitlines()]
each_case = pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])


def run(case, chunks):
    return parse(case["dialect"], chunks, case["tools"], case["starts_in_reasoning"])


@each_case
def test_case_gives_the_expected_reply(case):
    parsed, expect = run(case, [case["text"]]), case["expect"]
    assert parsed.reasoning.strip() == expect["reasoning"].strip()
    assert parsed.content.strip() == expect["content"].strip()
    assert strict(parsed.calls) == strict([(call["name"], call["arguments"]) for call in expect["tool_calls"]])
    assert len(parsed.raw_calls) - len(parsed.calls) <= expect.get("truncated", False)


@each_case
def test_chunking_does_not_change_a_case(case):
    text, rng = case["text"], random.Random(case["id"])
    whole = run(case, [text])
    chunkings = [[text[:cut], text[cut:]] for cut in range(len(text) + 1)]
    chunkings += [in_pieces(text, size) for size in (1, 2, 3, 4, 7, 16)] + [at_random(text, rng) for _ in range(5)]
    for chunks in chunkings:
        assert run(case, chunks) == whole, chunks


@each_case
def test_a_cut_anywhere_keeps_finished_calls_and_leaks_no_markup_after_them(case):
    whole = run(case, [case["text"]])
    for cut in range(len(case["text"])):
        parsed = run(case, [case["text"][:cut]])
        for (name, text, complete), (whole_name, whole_text, _) in zip(parsed.raw_calls, whole.raw_calls, strict=False):
            assert name == whole_name
            assert text == whole_text if complete else whole_text.startswith(text), cut
        assert len(parsed.raw_calls) <= len(whole.raw_calls)
        if parsed.raw_calls and not parsed.raw_calls[-1][2]:
            assert whole.content.startswith(parsed.content) and whole.reasoning == parsed.reasoning
