"""gpt-oss's harmony format: a reply is a series of messages, whose headers say what each is.

A header names a channel, and for a call also a recipient, before or after the channel. The prompt ends inside the
first header, after its role.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from farspan.parser_service.engine.dialect import Dialect, read_after_blank, read_text
from farspan.parser_service.engine.limits import MAX_NAME_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import NOTHING, SKIP_BLANK, Markers, Reader, discard, hold, match, scan
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax
from farspan.parser_service.engine.syntax.json_calls import read_arguments
from farspan.parser_service.engine.syntax.json_text import next_token

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
STOP_TOKENS = ("<|call|>", "<|return|>")
NEXT_MESSAGE = f"{END}{START}assistant"

_ENDS = (END, *STOP_TOKENS)
_BREAKS = Markers(START, CHANNEL, *_ENDS)
_FIRST_BREAKS = Markers(*_BREAKS.whole, "to=")
_BEFORE_BREAK = Markers(before=_BREAKS.whole)
_HEADER_ENDS = Markers(MESSAGE, before=(START, *_ENDS))
_MAX_HEADER_CHARS = 2 * MAX_NAME_CHARS

_RECIPIENT = re.compile(r"(?<!\w)to=(?!assistant(?![^\s<]))(?:functions\.)?([^\s<]*)")
_IS_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_HEADER_WORDS = re.compile(r"<\|start\|>(?:assistant)?|<\|channel\|>(?:analysis|commentary|final)?")


class _Messages(Syntax):
    openers = (CHANNEL, START)
    closer = END
    tags = (CONSTRAIN, MESSAGE)

    def read_call(self, reply: Reply, tools: Toolbox) -> Reader[None]:
        """Reads the body of a call that its header has started."""
        yield SKIP_BLANK
        if (yield match(_BEFORE_BREAK)):
            reply.write("{}")
        else:
            yield from read_arguments((yield from next_token()), reply.write)
        reply.end_call(complete=True)

    def skip_call(self, error: MalformedCallError) -> Reader[None]:
        yield scan(_BEFORE_BREAK, discard)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return NEXT_MESSAGE.join(
            f"{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}{json.dumps(it, ensure_ascii=False)}"
            for name, it in calls
        )


@dataclass(frozen=True)
class Harmony(Dialect):
    """The analysis channel is reasoning, a message with a recipient is a call, and all else is content."""

    name: str = "openai"
    syntax: Syntax = _Messages()  # noqa: RUF009
    think_opener: str = f"{CHANNEL}analysis{MESSAGE}"
    think_closer: str = END
    stop_tokens: tuple[str, ...] = STOP_TOKENS
    can_reason_again: bool = True

    def ends_in_answer(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((END, MESSAGE)) and not self.opens_reasoning(prompt)

    def read(
        self, reply: Reply, tools: Toolbox | None, starts_in_content: bool, verbatim_content: bool
    ) -> Reader[None]:
        reply.in_header = not starts_in_content
        if reply.in_reasoning:
            yield from self._read_lead(reply)  # the model may repeat the prompt's header
        breaks = _BREAKS if starts_in_content or reply.in_reasoning else _FIRST_BREAKS
        was_reasoning = True if reply.in_reasoning else None  # the last message; None if it was no text
        while True:
            marker = ""
            if not reply.in_reasoning:
                blank, marker = yield from read_after_blank(breaks, reply)
                reply.write("" if reply.in_header and marker not in ("", *_ENDS) else blank)
                if not marker:
                    reply.in_header = False
                    if verbatim_content:
                        yield scan(NOTHING, reply.write)
            marker, breaks = marker or (yield from read_text(_BREAKS, reply)), _BREAKS
            if marker in _ENDS:
                reply.set_reasoning(False)
                continue

            held = [marker]
            has_body = (yield hold(_HEADER_ENDS, held, _MAX_HEADER_CHARS)) == MESSAGE
            header = "".join(held)
            recipient = _RECIPIENT.search(header)
            if recipient and tools is not None:
                reply.in_header, was_reasoning = False, None
                yield from self._read_call(recipient[1] if has_body else "", reply, tools)
            elif recipient:
                reply.in_header &= reply.in_reasoning
                reply.write(header + MESSAGE * has_body)
            elif has_body:
                is_reasoning = bool(_IS_ANALYSIS.search(header))
                reply.set_reasoning(is_reasoning)
                reply.in_header &= is_reasoning
                reply.write("\n" if was_reasoning is is_reasoning else "")
                was_reasoning = is_reasoning
                if verbatim_content and not is_reasoning:
                    yield scan(NOTHING, reply.write)
            else:  # the text ran on from the header with no marker between
                reply.set_reasoning(reply.in_reasoning or bool(_IS_ANALYSIS.search(header)))
                reply.write(_HEADER_WORDS.sub("", header))

    def _read_call(self, name: str, reply: Reply, tools: Toolbox) -> Reader[None]:
        reply.set_reasoning(False)
        try:
            if not 0 < len(name) <= MAX_NAME_CHARS:
                raise MalformedCallError
            reply.start_call(name)
            yield from self.syntax.read_call(reply, tools)
        except MalformedCallError as error:
            reply.end_call(complete=False)
            yield from self.syntax.skip_call(error)
