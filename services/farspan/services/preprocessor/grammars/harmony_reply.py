"""The grammar of a reply in harmony: at most one message of analysis, then a final message or calls."""

from collections.abc import Mapping

from farspan.common.lark_text import literal, text_without
from farspan.parser_service.engine.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, NEXT_MESSAGE, START, STOP_TOKENS
from farspan.services.preprocessor.grammars.json_notation import JsonNotation
from farspan.services.preprocessor.grammars.reply import Calling, Content, Reasoning, ReplyWriter
from farspan.services.preprocessor.grammars.values import Value

_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *STOP_TOKENS)
_NEXT = literal(NEXT_MESSAGE)
_COMMENTARY, _RECIPIENT = f"{CHANNEL}commentary", " to=functions."
_HEADER_END = f'((" " | " "? {literal(CONSTRAIN)}) "json")? {literal(MESSAGE)}'


class HarmonyWriter(ReplyWriter):
    """With `Reasoning.NONE`, the prompt has ended inside the final message."""

    def write(
        self, content: Content | None, calling: Calling, arguments: Mapping[str, Value], single_call: bool
    ) -> str:
        rules, ways = self._rules, []
        if calling is not Calling.FORBIDDEN:
            ways.append(self._calls(arguments, single_call, may_speak=calling is Calling.OPTIONAL and not content))
        if calling is not Calling.REQUIRED:
            free = rules.terminal(self._thought(_MARKERS, needs_closer=True), self._text())
            ways.append(self._content(content, _MARKERS) if content else free)
        return rules.text(" | ".join(ways))

    def _calls(self, arguments: Mapping[str, Value], single: bool, may_speak: bool) -> str:
        rules, notation = self._rules, JsonNotation(self._rules, self.scalars)
        values = {name: notation.write(value) for name, value in arguments.items()}

        def names(then: str) -> str:
            calls = (f"{rules.terminal(literal(name + then), _HEADER_END)} {value}" for name, value in values.items())
            return rules.rule(" | ".join(calls))

        channel_first, recipient_first = names(""), names(_COMMENTARY)

        def call(lead: str, recipient_lead: str) -> str:
            one = f"{rules.terminal(lead, literal(_COMMENTARY + _RECIPIENT))} {channel_first}"
            return rules.rule(f"{one} | {rules.terminal(recipient_lead, literal(_RECIPIENT))} {recipient_first}")

        if self._reasoning is Reasoning.NONE:
            said = self._text() if may_speak else ""
            first = call(f"{said} {_NEXT}?", f"{said} {_NEXT}")
        else:
            preamble = f"({literal(_COMMENTARY + MESSAGE)} {self._text()} {_NEXT})?" if may_speak else ""
            first = call(lead := f"{self._analysis()} {preamble}", lead)
        return first if single else f"{first} {call(_NEXT, _NEXT)}*"

    def _thought(self, call_starts: tuple[str, ...] | list[str], needs_closer: bool, then: str = "") -> str:
        """All that comes before the final message's text."""
        if self._reasoning is Reasoning.NONE:
            return ""
        return f"{self._analysis()} {literal(f'{CHANNEL}final')} {_HEADER_END} {then}"

    def _analysis(self) -> str:
        rest = f"{self._text()} {_NEXT}"
        return rest if self._reasoning is Reasoning.OPEN else f"({literal(f'{CHANNEL}analysis{MESSAGE}')} {rest})?"

    def _text(self) -> str:
        return self._rules.terminal(text_without(_MARKERS))
