"""Splits a model's output into reasoning, content and tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from farspan.parser_service.engine.dialects import get_dialect
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Scanner
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.events import Event


class StreamParser:
    """Parses one reply, in time linear in its length. How the text is cut into chunks never changes the result.

    `tools` are OpenAI function tools, whose schemas type the arguments. `starts_in_reasoning` says that the prompt
    ends by opening reasoning, and `starts_in_content` that it ends inside the answer, so a think opener is text.
    With `calls=False` only reasoning is split off, and the markup of calls is text. With `verbatim_content`, the
    answer is either calls or content, and markup inside the content is text.
    An unknown dialect or a bad schema raises `ValueError`; model output never raises.
    """

    def __init__(
        self,
        dialect: str,
        tools: Sequence[Mapping[str, Any]] | Toolbox | None = None,
        starts_in_reasoning: bool = False,
        *,
        calls: bool = True,
        starts_in_content: bool = False,
        verbatim_content: bool = False,
    ) -> None:
        grammar = get_dialect(dialect)
        toolbox = tools if isinstance(tools, Toolbox) else Toolbox(tools)
        self._reply = Reply(starts_in_reasoning and bool(grammar.think_closer), calls)
        reader = grammar.read(self._reply, toolbox if calls else None, starts_in_content, verbatim_content)
        self._scanner = Scanner(reader)
        self._finished = False

    @property
    def in_reasoning(self) -> bool:
        """Whether the text so far ends inside reasoning."""
        return self._reply.in_reasoning

    @property
    def in_header(self) -> bool:
        """Whether the text so far is only reasoning and headers, in a dialect whose messages have headers."""
        return self._reply.in_header

    def feed(self, text: str) -> list[Event]:
        """The events that `text` settles. What may still be markup is held back."""
        if self._finished:
            raise ValueError("feed() was called after finish()")
        self._scanner.feed(text)
        return self._reply.take_events()

    def finish(self) -> list[Event]:
        """Ends the output: releases held text, and ends an open call with `complete=False`."""
        if not self._finished:
            self._finished = True
            self._scanner.finish()
            self._reply.finish()
        return self._reply.take_events()
