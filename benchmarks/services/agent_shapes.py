"""A coding agent's requests in each protocol, with the habits of real clients that can defeat a prefix cache."""

import json
import random
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

Json = dict[str, Any]

_NUM_TOOLS = 20
_TOOL_SEARCH_TURN = 10
_WORDS = ("def", "return", "self", "value", "import", "the", "file", "test", "=", "(", "):\n   ", "for", "in", "if")
_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


@cache
def _text(topic: str, num_words: int) -> str:
    return " ".join(random.Random(topic).choices(_WORDS, k=num_words))


def _tools(schema_key: str) -> list[Json]:
    described = ((f"tool{index}", _text(f"tool {index}", 300)) for index in range(_NUM_TOOLS))
    return [{"name": name, "description": text, schema_key: _PARAMETERS} for name, text in described]


def _round(index: int) -> tuple[str, str, Json, str]:
    """A call's id, the reasoning before it, its arguments and its result."""
    return f"call_{index}", _text(f"thought {index}", 80), {"path": f"src/{index}.py"}, _text(f"file {index}", 800)


def messages(num_rounds: int) -> Json:
    """As Claude Code sends it.

    The billing block changes with every request. System messages follow the first question and each result. The last
    result is a list of blocks, and later a string. A tool search adds a deferred tool to the middle of the list.
    """
    billing = f"x-anthropic-billing-header: cc_version=2; cch={secrets.token_hex(3)};"
    tools = _tools("input_schema")
    history = [{"role": "user", "content": "Fix the test."}, {"role": "system", "content": _text("environment", 2000)}]
    for index in range(num_rounds):
        call_id, thought, arguments, text = _round(index)
        result: Any = text
        if index == _TOOL_SEARCH_TURN:
            tools.insert(_NUM_TOOLS // 2, {"name": "found", "input_schema": _PARAMETERS, "defer_loading": True})
            result = [{"type": "tool_reference", "tool_name": "found"}]
        elif index == num_rounds - 1:
            result = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
        call = {"type": "tool_use", "id": call_id, "name": "tool0", "input": arguments}
        turns: list[Json] = [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": thought, "signature": ""}, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
            {"role": "system", "content": f"{10**6 - index} tokens are left."},
        ]
        history += turns
    system = [{"type": "text", "text": text} for text in (billing, _text("system", 2000))]
    return {"model": "any", "max_tokens": 1, "system": system, "tools": tools, "messages": history}


def responses(num_rounds: int) -> Json:
    """As Codex sends it: two developer messages, a namespace, a hosted tool, and an item for each part of a turn."""
    *functions, last = ({"type": "function", **tool} for tool in _tools("parameters"))
    tools = [*functions, {"type": "namespace", "name": "extra", "tools": [last]}, {"type": "web_search"}]
    opening = [("developer", _text("system", 2000)), ("developer", _text("environment", 2000)), ("user", "Fix it.")]
    items: list[Json] = [{"role": role, "content": [{"type": "input_text", "text": text}]} for role, text in opening]
    for call_id, thought, arguments, result in map(_round, range(num_rounds)):
        items += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]},
            {"type": "function_call", "call_id": call_id, "name": "tool0", "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    return {"model": "any", "max_output_tokens": 1, "tools": tools, "input": items, "prompt_cache_key": "one"}


def chat(num_rounds: int) -> Json:
    history: list[Json] = [{"role": "system", "content": _text("system", 4000)}, {"role": "user", "content": "Fix it."}]
    for call_id, thought, arguments, result in map(_round, range(num_rounds)):
        call = {"id": call_id, "type": "function", "function": {"name": "tool0", "arguments": json.dumps(arguments)}}
        history += [
            {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    tools = [{"type": "function", "function": tool} for tool in _tools("parameters")]
    return {"max_tokens": 1, "tools": tools, "messages": history}


@dataclass(frozen=True, slots=True)
class Protocol:
    route: str
    body: Callable[[int], Json]  # after so many rounds of a call and its result
    counts: Callable[[Json], tuple[int, int]]  # of the prompt's tokens and the cached ones, from a reply's usage


PROTOCOLS = {
    "Chat Completions": Protocol(
        "/v1/chat/completions", chat, lambda it: (it["prompt_tokens"], it["prompt_tokens_details"]["cached_tokens"])
    ),
    "Messages": Protocol(
        "/v1/messages",
        messages,
        lambda it: (it["input_tokens"] + it["cache_read_input_tokens"], it["cache_read_input_tokens"]),
    ),
    "Responses": Protocol(
        "/v1/responses", responses, lambda it: (it["input_tokens"], it["input_tokens_details"]["cached_tokens"])
    ),
}
