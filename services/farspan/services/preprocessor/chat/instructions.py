"""Gives every system, developer and root message a place in the prompt, where the template would drop or move it."""

from itertools import takewhile

from farspan.services.preprocessor.chat.template import JsonObject
from farspan.services.preprocessor.chat.template_traits import TemplateTraits

INSTRUCTION_ROLES = ("system", "developer", "root")


def place_instructions(messages: list[JsonObject], traits: TemplateTraits) -> list[JsonObject]:
    """A later instruction stays where it is, since moving it to the top would change the prefix in the cache."""
    root = messages[:1] if messages[0]["role"] == "root" else []
    rest = [each | {"role": "system"} if each["role"] == "root" else each for each in messages[len(root) :]]
    leading = list(takewhile(lambda each: each["role"] in INSTRUCTION_ROLES, rest)) if traits.shows_first_system else []
    rest = rest[len(leading) :]
    if len(leading) > 1 and not traits.shows_second_system:
        leading = [{"role": leading[0]["role"], "content": paragraphs(*(each["content"] for each in leading))}]
    if traits.shows_first_system and traits.shows_later_system:
        if not traits.shows_later_developer:
            rest = [each | {"role": "system"} if each["role"] == "developer" else each for each in rest]
        return root + leading + rest
    return root + leading + _merged_into_neighbours(rest)


def _merged_into_neighbours(messages: list[JsonObject]) -> list[JsonObject]:
    """Makes each instruction part of the user message or tool result before it, or else of the one after it.

    A user turn of its own is the last resort: many templates drop the reasoning before the last user turn, which would
    change the prefix, and some insist that roles alternate.
    """
    turns: list[tuple[JsonObject, list[str]]] = []
    is_placeholder = False  # the last turn has only instructions so far
    for message in messages:
        if message["role"] not in INSTRUCTION_ROLES:
            waiting = turns.pop()[1] if is_placeholder and message["role"] != "assistant" else []
            turns.append((message, waiting))
            is_placeholder = False
        elif not turns or turns[-1][0]["role"] == "assistant":
            turns.append(({"role": "user"}, []))
            is_placeholder = True
        turns[-1][1].append(message["content"])
    return [message | {"content": paragraphs(*texts)} for message, texts in turns]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
