"""Renders a prompt that ends inside the last assistant message, for the model to go on from there."""

import secrets
from collections.abc import Callable

from farspan.parser_service.engine.dialects import Dialect
from farspan.protos.v1.inference_pb2 import Message
from farspan.rpc.errors import invalid
from farspan.services.preprocessor.chat.template import ChatTemplate, JsonObject
from farspan.services.preprocessor.chat.thinking import ChatPrompt, reasoning_after
from farspan.services.preprocessor.grammars.reply import Reasoning

Render = Callable[[list[JsonObject], bool], str]  # takes the messages and add_generation_prompt

_PARAM = "continue_final_message"


def check_continuable(last: Message) -> None:
    if last.role != "assistant":
        raise invalid(_PARAM, "needs the last message to be the assistant's")
    if last.tool_calls:
        raise invalid(_PARAM, "cannot continue a message that has tool calls")


def continue_final_message(
    messages: list[JsonObject], render: Render, template: ChatTemplate, dialect: Dialect | None
) -> ChatPrompt:
    """Puts a mark that no request can guess after the last message's text, and cuts the prompt there.

    The mark also keeps a template that trims from removing whitespace at the end of that text.
    """
    *history, last = messages
    mark = str(secrets.randbelow(9 * 10**29) + 10**29)

    def render_to_mark(**marked: str) -> str | None:
        before, found, _ = render([*history, last | marked], False).rpartition(mark)
        return before.replace(mark, "") if found else None

    content, reasoning = last["content"], last.get("reasoning", "")
    if content or not reasoning:
        if (text := render_to_mark(content=content + mark)) is None:
            raise invalid(_PARAM, "cannot be used: the model's chat template does not show the last message")
        return _after_content(text, content, template, dialect)

    if dialect and dialect.think_opener:
        if (text := render_to_mark(reasoning=reasoning + mark, reasoning_content=reasoning + mark)) is not None:
            return ChatPrompt(text, Reasoning.OPEN)
        # The template drops past reasoning, so open it as the model would.
        text = render(history, True)
        if (state := reasoning_after(text, template, dialect)) is not Reasoning.NONE:
            opener = template.trust(dialect.think_opener) if state is Reasoning.OPTIONAL else ""
            return ChatPrompt(text + opener + reasoning, Reasoning.OPEN)
    raise invalid(_PARAM, "cannot continue a message that has only reasoning: the prompt has no place for it")


def _after_content(text: str, content: str, template: ChatTemplate, dialect: Dialect | None) -> ChatPrompt:
    """Reads the content as the parser reads a reply, so a think opener counts only at its start."""
    if not content.strip():
        return ChatPrompt(text, reasoning_after(text, template, dialect))
    if dialect and dialect.think_opener and content.lstrip().startswith(dialect.think_opener):
        _, closer, content = content.partition(dialect.think_closer)
        if not closer:
            return ChatPrompt(text, Reasoning.OPEN)
    return ChatPrompt(text, Reasoning.NONE, has_content=bool(content.strip()))
