"""Puts the reasoning of an earlier assistant message where the chat template looks for it."""

import re
from enum import Enum, auto

from farspan.services.preprocessor.chat.probe import WORD, Probe, tool_round, turn
from farspan.services.preprocessor.chat.template import JsonObject


class ReasoningPlace(Enum):
    USUAL = auto()  # `reasoning` and `reasoning_content`
    THINKING = auto()  # `thinking`
    THINKING_ALONE = auto()  # `thinking`, which a message with calls cannot have beside content (gpt-oss)
    PART = auto()  # a part of the content (Mistral)


def probe_reasoning_place(probe: Probe) -> ReasoningPlace:
    call, result = tool_round()
    sample = call | {"content": "text", "reasoning": WORD, "reasoning_content": WORD}
    for place in ReasoningPlace:
        text = probe.render(turn("user"), with_reasoning(sample, place), result)
        prints_list = place is ReasoningPlace.PART and re.search(f"[\"']{WORD}", text)  # it takes only strings
        if WORD in text and not prints_list:
            return place
    return ReasoningPlace.USUAL


def with_reasoning(message: JsonObject, place: ReasoningPlace) -> JsonObject:
    """`message`, whose content is a string or a list of parts, with its `reasoning` in `place` too."""
    reasoning, content = message.get("reasoning"), message["content"]
    if not reasoning or place is ReasoningPlace.USUAL:
        return message
    if place is ReasoningPlace.PART:
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
    if place is ReasoningPlace.THINKING_ALONE and "tool_calls" in message and content and isinstance(content, str):
        return message | {"thinking": f"{reasoning}\n\n{content}", "content": ""}
    return message | {"thinking": reasoning}
