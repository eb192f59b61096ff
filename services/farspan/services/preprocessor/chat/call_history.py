"""Reshapes past tool calls for templates that cannot take them as clients send them."""

import hashlib
import re
import string
from collections import Counter, deque

from farspan.services.preprocessor.chat.instructions import paragraphs
from farspan.services.preprocessor.chat.template import JsonObject

_ALPHABET = string.ascii_letters + string.digits
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def one_call_a_message(messages: list[JsonObject]) -> list[JsonObject]:
    """Gives each call a message of its own, straight before its result. Results must be in the order of their calls."""
    shaped: list[JsonObject] = []
    waiting: deque[JsonObject] = deque()
    waiting_ids = Counter[str]()

    def place_call() -> str:
        shaped.append(waiting.popleft())
        waiting_ids[call_id := shaped[-1]["tool_calls"][0]["id"]] -= 1
        return str(call_id)

    previous_role = ""
    for message in messages:
        role, calls = message["role"], message.get("tool_calls", [])
        if role == "tool":
            call_id = message.get("tool_call_id")
            is_known = waiting_ids[call_id or ""] > 0 and bool(call_id)
            while waiting and place_call() != call_id and is_known:  # those before it were abandoned
                pass
        elif not calls or previous_role != "assistant":
            while waiting:
                place_call()
        for number, call in enumerate(calls):
            waiting.append(({"role": role, "content": ""} if number else message) | {"tool_calls": [call]})
            waiting_ids[call["id"]] += 1
        if not calls:
            shaped.append(message)
        previous_role = role
    return shaped + list(waiting)


def with_open_turn(messages: list[JsonObject]) -> list[JsonObject]:
    """Makes what the assistant said before each call of its running turn part of its reasoning.

    Gemma 4's template would put it after the results and end the turn there, and open no other for the model.
    """
    start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    shaped = messages[:start]
    for message in messages[start:]:
        if "tool_calls" in message and message["content"]:
            text = paragraphs(message.get("reasoning", ""), message["content"])
            message = message | {"content": "", "reasoning": text, "reasoning_content": text}
        shaped.append(message)
    return shaped


def with_short_ids(messages: list[JsonObject]) -> list[JsonObject]:
    """Gives every call and result an id of nine letters and digits, the same in each request of a conversation.

    A call with no id gets one from its place, and a result with none answers the first call that has no result yet.
    """
    shaped = []
    unanswered: deque[str] = deque()
    answered: set[str] = set()
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call | {"id": _short(call["id"] or f"{index} {number}")}
                for number, call in enumerate(message["tool_calls"])
            ]
            message, unanswered, answered = message | {"tool_calls": calls}, deque(it["id"] for it in calls), set()
        elif message["role"] == "tool":
            while unanswered and unanswered[0] in answered:
                unanswered.popleft()
            call_id = _short(message.get("tool_call_id") or (unanswered[0] if unanswered else str(index)))
            answered.add(call_id)
            message = message | {"tool_call_id": call_id}
        shaped.append(message)
    return shaped


def _short(call_id: str) -> str:
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in hashlib.sha256(call_id.encode()).digest()[:9])
