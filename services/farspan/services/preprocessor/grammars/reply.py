"""The grammar of a whole reply: free reasoning, then what the request demands."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from farspan.common import limits
from farspan.common.lark_text import ANY_TEXT, Rules, either, literal, text_without
from farspan.parser_service.engine.dialects import Dialect
from farspan.services.preprocessor.grammars.calls import BLANKS, call_syntax
from farspan.services.preprocessor.grammars.json_notation import JsonNotation
from farspan.services.preprocessor.grammars.scalars import Quoting, Scalars
from farspan.services.preprocessor.grammars.values import Constants, String, Value


class Reasoning(Enum):
    NONE = auto()
    OPEN = auto()  # the prompt has opened it
    OPTIONAL = auto()  # the model may open it


class Calling(Enum):
    FORBIDDEN = auto()
    OPTIONAL = auto()
    REQUIRED = auto()


@dataclass(frozen=True, slots=True)
class UserLark:
    """A client's grammar of the content, which llguidance takes as it is."""

    text: str


Content = Value | String | Constants | UserLark
"""JSON, or plain text: a match, or one of some choices."""


class ReplyWriter:
    """Writes one grammar. Its methods raise `TooComplex`."""

    def __init__(self, dialect: Dialect | None, reasoning: Reasoning, starts_in_content: bool) -> None:
        self._starts_in_content = starts_in_content
        self._dialect = dialect
        self._reasoning = reasoning if dialect else Reasoning.NONE
        self._rules = Rules(limits.GRAMMAR.maximum)
        self.scalars = Scalars(self._rules)

    def write(
        self, content: Content | None, calling: Calling, arguments: Mapping[str, Value], single_call: bool
    ) -> str:
        """`content` constrains a reply without calls, if it is not free. `arguments` are by the tool's name."""
        rules = self._rules
        if calling is Calling.FORBIDDEN and content:
            return rules.text(self._content(content, ()))
        assert self._dialect
        syntax = call_syntax(self._dialect)
        assert syntax
        call_starts = sorted({*self._dialect.block_openers, *syntax.strays})
        prose = rules.terminal(text_without(call_starts))
        if calling is Calling.FORBIDDEN:
            return rules.text(prose)
        opener = rules.terminal(either(literal(it) for it in call_starts if it not in syntax.strays))
        block = syntax.block(rules, self.scalars, arguments, single_call)
        if calling is Calling.OPTIONAL and content is None:
            call = rules.rule(rules.terminal(prose, opener), block)
            return rules.text(f"{call} | {prose}" if single_call else f"{call}* {prose}")

        more = ""
        if syntax.separator is None and not single_call:
            more = f"({rules.terminal(literal(chr(10)) + '?', opener)} {block})*"
        thought = self._thought(call_starts, needs_closer=calling is Calling.OPTIONAL)
        calls = rules.rule(rules.terminal(thought, BLANKS, opener), block, more)
        if calling is Calling.OPTIONAL and content:
            return rules.text(f"{calls} | {self._content(content, call_starts)}")
        return rules.text(calls)

    def _content(self, content: Content, call_starts: tuple[str, ...] | list[str]) -> str:
        rules, thought = self._rules, self._thought(call_starts, needs_closer=True)
        if isinstance(content, Value):
            lead = thought and rules.terminal(self._thought(call_starts, needs_closer=True, then=BLANKS))
            return f"{lead} {JsonNotation(rules, self.scalars).write(content)}"
        if isinstance(content, UserLark):
            return f"{thought and rules.terminal(thought)} @user"
        if isinstance(content, String):
            text = self.scalars.text(content, Quoting())
        else:
            text = either(map(literal, content.values))
        markers = [*call_starts, *([self._dialect.think_opener] if thought and self._dialect else [])]
        if markers:  # or the lexer would take them for the start of the text
            text = f"({text} & ~(/\\s*/ {either(map(literal, markers))} {ANY_TEXT}))"
        return rules.terminal(thought, text)

    def _thought(self, call_starts: tuple[str, ...] | list[str], needs_closer: bool, then: str = "") -> str:
        """The part of a terminal for the reasoning, with `then` after its closer."""
        if self._dialect is None or self._reasoning is Reasoning.NONE:
            return ""
        closer = f"({literal(self._dialect.think_closer)} {then})"
        text = text_without([self._dialect.think_closer, *call_starts])
        thought = f"{self._rules.terminal(text)} {closer}{'?' * (not needs_closer)}"
        if self._reasoning is Reasoning.OPEN:
            return thought
        return f'("\\n"? {literal(self._dialect.think_opener)} {thought} | {closer})?'  # a bare closer skips it
