"""Seeded differential tests and fuzzing. FARSPAN_TEST_PARSER_REPLIES sets the replies a dialect, for a long run."""

import os
import random

import pytest

from farspan.parser_service.engine.dialects import DIALECTS
from tests.support.parsing import at_random, parse, spell, strict
from tests.support.random_replies import DATA, RandomReply
from tests.support.whole_text_parser import Undefined, parse_whole

NUM_REPLIES = int(os.environ.get("FARSPAN_TEST_PARSER_REPLIES", "100"))
MARKUP = [
    "§",
    "§ ",
    "§<",
    "§</",
    "§<item>",
    "§</item>",
    "§</invoke>",
    '§<invoke name="f">',
    "§<a>",
    "¶",
    "call:",
    "(",
    ")",
]
MARKUP += [
    "§</a>",
    "<parameter=a>",
    "\n<parameter=",
    '<parameter name="a">',
    "<arg_key>",
    "</arg_key>",
    "[",
    '"name":',
    "\ud83c",
]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_streaming_agrees_with_the_whole_text_parser(dialect, record_property):
    num_compared = num_written = 0
    for seed in range(NUM_REPLIES):
        rng = random.Random(f"{dialect} {seed}")
        reply = RandomReply(dialect, rng)
        num_written += reply.num_calls
        try:
            reasoning, content, calls = parse_whole(dialect, reply.text, reply.tools, reply.starts_in_reasoning)
        except Undefined:  # a value happened to spell the end of its own call
            continue
        parsed = parse(dialect, at_random(reply.text, rng), reply.tools, reply.starts_in_reasoning)
        assert strict(parsed.calls) == strict(calls), reply.text
        assert (parsed.reasoning, parsed.content, len(parsed.raw_calls)) == (reasoning, content, len(calls)), reply.text
        num_compared += len(calls)
    record_property("calls_compared", num_compared)
    assert num_compared > 0.9 * num_written


def damage(text, dialect, rng):
    syntax = DIALECTS[dialect].syntax
    fragments = [*map(spell, MARKUP), *DATA, *(*syntax.openers, syntax.closer, *syntax.call_openers, *syntax.tags) * 4]
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randrange(len(text) + 1)
        stop = start + rng.choice([0, 0, 1, 1, 12, 60])
        text = text[:start] + "".join(rng.choices(fragments, k=rng.choice([0, 1, 1, 6]))) + text[stop:]
    return text[: rng.randrange(len(text) + 1)] if rng.random() < 0.3 else text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_damaged_output_gives_well_formed_events_under_any_chunking(dialect):
    endings = set()
    for seed in range(NUM_REPLIES):
        rng = random.Random(f"damaged {dialect} {seed}")
        reply = RandomReply(dialect, rng)
        text = damage(reply.text, dialect, rng)
        whole = parse(dialect, [text], reply.tools, reply.starts_in_reasoning)
        for chunks in (text, at_random(text, rng)):
            assert parse(dialect, chunks, reply.tools, reply.starts_in_reasoning) == whole, text
        endings.update(complete for _, _, complete in whole.raw_calls)
    assert endings == {True, False}
