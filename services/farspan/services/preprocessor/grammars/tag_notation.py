"""Arguments that are written as tags around raw text."""

from dataclasses import dataclass

from farspan.common.lark_text import Rules, either, literal
from farspan.services.preprocessor.grammars.json_notation import JsonNotation, json_spellings
from farspan.services.preprocessor.grammars.notation import Notation
from farspan.services.preprocessor.grammars.scalars import Quoting, Scalars
from farspan.services.preprocessor.grammars.values import Array, Constants, Number, Object, Option, String, Value

_FREE_KEY = r'/[^<>"\/\n\]][^<>"\n\]]*/'


@dataclass(frozen=True, slots=True)
class Tags:
    opener: str  # KEY stands for the key
    closer: str
    enders: tuple[str, ...]  # what a parser may take for the end of a string
    nests: bool = False  # objects and arrays are elements too, where other dialects write JSON
    lead: str = ""  # optional layout, before an argument and in place of ~ in the opener

    def __call__(self, rules: Rules, scalars: Scalars) -> Notation:
        return _TagNotation(self, rules, scalars)


class _TagNotation(Notation):
    """The rule of a value includes its closing tag, up to any key in it, since only that ends raw text."""

    def __init__(self, tags: Tags, rules: Rules, scalars: Scalars) -> None:
        super().__init__(rules, scalars)
        self._tags = tags
        self._json = JsonNotation(rules, scalars)
        self._quoting = Quoting(closer=tags.closer.partition("KEY")[0], enders=tags.enders)
        self._end = rules.terminal(literal(self._quoting.closer))
        self._lead = tags.lead and f"{literal(tags.lead)}?"

    def _root(self, value: Value) -> str:
        return self._rules.rule(" | ".join(self._members(it) or '""' for it in value.options if isinstance(it, Object)))

    def _alternatives(self, value: Value) -> list[str]:
        options = value.options
        unquoted = Number if self._tags.nests else Number | Array | Object
        if any(isinstance(it, String) for it in options) and any(isinstance(it, unquoted) for it in options):
            # The lexer would follow the string through the others, so the string must allow them.
            options = [String(), *(it for it in options if not isinstance(it, unquoted | String | Constants))]
        return list(map(self._option, options))

    def _option(self, option: Option) -> str:
        match option:
            case Constants(values):
                texts = (text for it in values for text in ([it] if isinstance(it, str) else json_spellings(it)))
                return self._rules.terminal(either(map(literal, texts)), self._end)
            case String():
                return self._scalars.string(option, self._quoting)
            case Array() if self._tags.nests:
                return f"{self._items(option)} {self._end}"
            case Object() if self._tags.nests:
                return f"{self._members(option)} {self._end}"
        return f"{self._json.write(Value([option]))} {self._end}"

    def _member(self, key: str, value: Value) -> str:
        return self._element(literal(key), value)

    def _other_member(self, option: Object, value: Value) -> str:
        key = self._scalars.text(option.other_keys, Quoting(), map(literal, option.members))
        return self._element(self._rules.terminal(f"{key} & {_FREE_KEY}"), value)

    def _item(self, value: Value) -> str:
        return self._rules.rule(self._member("item", value))

    def _element(self, key: str, value: Value) -> str:
        before, _, after = self._tags.opener.partition("KEY")
        layout = f" {self._lead} ".join(map(literal, after.split("~")))
        opener = self._rules.terminal(self._lead, literal(before), key, layout)
        _, has_key, last = self._tags.closer.partition("KEY")
        return f"{opener} {self._name(value)} {self._rules.terminal(key, literal(last)) if has_key else ''}"
