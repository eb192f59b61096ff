"""Runs a StreamParser over chunks, checks that its events are well formed, and joins them."""

import json
from dataclasses import dataclass, field

from farspan.parser_service import (
    ContentDelta,
    ReasoningDelta,
    StreamParser,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)

NAMESPACE, DELIMITER = "]<]minimax[>[", '<|"|>'


def spell(text):
    """Writes out the two long markers, for which tests use § and ¶."""
    return text.replace("§", NAMESPACE).replace("¶", DELIMITER)


def tool(name, **properties):
    """An OpenAI tool. A property is a schema, or just the value of its `type`."""
    schemas = {key: value if isinstance(value, dict) else {"type": value} for key, value in properties.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": schemas}}}


def strict(value):
    """Text that is equal only for equal values of equal types, in any key order."""
    return json.dumps(value, sort_keys=True)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    raw_calls: list = field(default_factory=list)  # (name, arguments text, complete)

    @property
    def calls(self):
        """The complete calls, as (name, arguments)."""
        return [(name, json.loads(text)) for name, text, complete in self.raw_calls if complete]


def join_events(events, can_reason_again=False):
    reasoning, content, calls, ids = [], [], [], set()
    name = pieces = None
    for event in events:
        assert (name is not None) == isinstance(event, ToolCallArguments | ToolCallEnd)
        assert getattr(event, "text", None) != ""
        assert getattr(event, "index", len(calls)) == len(calls)
        if isinstance(event, ReasoningDelta):
            assert can_reason_again or not (content or calls)
            reasoning.append(event.text)
        elif isinstance(event, ContentDelta):
            content.append(event.text)
        elif isinstance(event, ToolCallStart):
            assert event.name and event.id and event.id not in ids
            ids.add(event.id)
            name, pieces = event.name, []
        elif isinstance(event, ToolCallArguments):
            pieces.append(event.text)
        else:
            if event.complete:
                assert isinstance(json.loads("".join(pieces), parse_int=len, parse_constant=_refuse), dict)
            calls.append((name, "".join(pieces), event.complete))
            name = None
    assert name is None
    return Parsed("".join(reasoning), "".join(content), calls)


def parse(dialect, chunks, tools=None, starts_in_reasoning=False):
    parser = StreamParser(dialect, tools, starts_in_reasoning)
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()
    return join_events(events, can_reason_again=dialect == "openai")


def in_pieces(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def at_random(text, rng):
    """Chunks of random sizes, some of them empty."""
    most, chunks, start = rng.choice([2, 5, 20, 80]), [], 0
    while start < len(text):
        size = rng.randint(0, most)
        chunks.append(text[start : start + size])
        start += size
    return chunks
