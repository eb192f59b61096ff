"""The grammar of a reply in Llama 3's format, where a call at the start needs no marker."""

import json
from collections.abc import Mapping

from farspan.common.lark_text import ANY_TEXT, literal, text_without
from farspan.services.preprocessor.grammars.calls import BLANKS
from farspan.services.preprocessor.grammars.json_notation import JsonNotation
from farspan.services.preprocessor.grammars.reply import Calling, Content, ReplyWriter
from farspan.services.preprocessor.grammars.values import Value

# Every start of a reply that the parser takes for a call, with ~ for whitespace.
_ANY_HEAD = r'/~\{~("type"~:~"function"~,~)?"name"~:~"[^"\\\n]+"~,~"(parameters|arguments)"~:~\{/'.replace(
    "~", r"[\s\x1c-\x1f]*"
)


class BareJsonWriter(ReplyWriter):
    def write(
        self, content: Content | None, calling: Calling, arguments: Mapping[str, Value], single_call: bool
    ) -> str:
        assert self._dialect
        rules, openers = self._rules, self._dialect.block_openers
        if calling is Calling.FORBIDDEN and content:
            return rules.text(self._content(content, ()))
        prose = rules.terminal(f"{text_without(openers)} & ~({_ANY_HEAD} {ANY_TEXT})")
        if calling is Calling.FORBIDDEN:
            return rules.text(prose)

        notation = JsonNotation(rules, self.scalars)
        heads = (f"{self._head(name)} {notation.write(value)}" for name, value in arguments.items())
        call = rules.rule(rules.rule(" | ".join(heads)), rules.terminal(BLANKS, '"}"'))
        is_free = calling is Calling.OPTIONAL and not content
        opener = rules.terminal(prose if is_free else BLANKS, literal(openers[0]))
        # Where the reply starts in its content, JSON with no marker is content.
        calls = f"{opener}{'' if self._starts_in_content else '?'} {call}" + ("" if single_call else f' (";" {call})*')
        if calling is Calling.REQUIRED:
            return rules.text(calls)
        return rules.text(f"{calls} | {self._content(content, openers) if content else prose}")

    def _head(self, name: str) -> str:
        """One terminal up to the arguments, since until then the same text may be prose."""

        def spaced(*words: str) -> str:
            return " ".join(f"{literal(word)} {BLANKS}" for word in words)

        kind = spaced('"type"', ":", '"function"', ",")
        rest = spaced('"name"', ":", json.dumps(name, ensure_ascii=False), ",", '"parameters"', ":")
        return self._rules.terminal(BLANKS, spaced("{"), f"({kind})?", rest)
