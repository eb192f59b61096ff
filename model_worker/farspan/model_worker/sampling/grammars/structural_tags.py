"""Translates `Grammar.format_json`, which older preprocessors send, into Lark."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from llguidance import regex_to_lark

from farspan.common import limits
from farspan.common.lark_text import Rules, TooComplex, either, literal, repeat, text_without

_Format = dict[str, Any]
_SCHEMA_OPTIONS = {"lenient": True, "whitespace_pattern": r"[ \t\r\n]{1,20}"}


def as_lark(format_json: str) -> str:
    """Raises `ValueError`."""
    rules = Rules(4 * limits.GRAMMAR.maximum)
    try:
        return rules.text(_Translator(rules).sequence([json.loads(format_json)]))
    except (KeyError, TypeError, AttributeError, RecursionError, TooComplex):
        raise ValueError("format_json is not a structural tag that this worker can read") from None


def _flatten(parts: Iterable[_Format | str]) -> Iterator[_Format]:
    for part in parts:
        if isinstance(part, str):
            yield {"type": "const_string", "value": part}
        elif part["type"] == "sequence":
            yield from _flatten(part["elements"])
        elif part["type"] == "tag":
            yield from _flatten([part["begin"], part["content"], part["end"]])
        else:
            yield part


def _is_regular(part: _Format) -> bool:
    inner = part.get("elements") or ([part["content"]] if "content" in part else [])
    return part["type"] not in ("json_schema", "dispatch", "tags_with_separator") and all(map(_is_regular, inner))


def _is_marker(part: _Format) -> bool:
    """Whether it is fixed text that must be there, and so can end a terminal."""
    if part["type"] == "or":
        return all(map(_is_marker, part["elements"]))
    return part["type"] == "const_string" and bool(part["value"].strip())


class _Translator:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def sequence(self, parts: Iterable[_Format | str]) -> str:
        """Regular parts join into one terminal up to the next marker, since the lexer never goes back."""
        names, run = [], []
        for part in _flatten(parts):
            if _is_regular(part):
                run.append(self._write(part, is_terminal=True))
            if run and (_is_marker(part) or not _is_regular(part)):
                names.append(self._rules.terminal(*run))
                run = []
            if not _is_regular(part):
                names.append(self._write(part, is_terminal=False))
        return self._rules.rule(*names, self._rules.terminal(*run) if run else "")

    def _write(self, part: _Format, is_terminal: bool) -> str:
        def inner(*parts: _Format | str) -> str:
            if not is_terminal:
                return self.sequence(parts)
            return self._rules.terminal(*(self._write(it, is_terminal) for it in _flatten(parts)))

        match part["type"]:
            case "const_string":
                return literal(part["value"])
            case "regex":
                return f"/{regex_to_lark(part['pattern'], 'dw')}/"
            case "any_text":
                return f"(/(?s:.){{0,{part.get('max_chars', '')}}}/ & {text_without(part.get('excludes', ()))})"
            case "or":
                return either(map(inner, part["elements"]))
            case "optional":
                return f"{inner(part['content'])}?"
            case "repeat":
                return repeat(inner(part["content"]), part["min"], None if part["max"] < 0 else part["max"])
            case "tags_with_separator":
                tag = self._rules.rule(either(map(inner, part["tags"])))
                return f"({tag} ({literal(part['separator'])} {tag})*)" + "?" * (not part.get("at_least_one"))
            case "dispatch":
                text = {"type": "any_text", "excludes": [*(it for it, _ in part["rules"]), *part.get("excludes", ())]}
                call = either(inner(text, trigger, then) for trigger, then in part["rules"])
                return f"{call}* {inner(text)}" if part.get("loop", True) else either([call, inner(text)])
            case "json_schema" if part.get("style", "json") == "json":
                return self._rules.rule("%json", json.dumps(part["json_schema"] | {"x-guidance": _SCHEMA_OPTIONS}))
        raise ValueError(f"format_json has {str(part.get('style') or part['type'])[:40]!r}, which needs Grammar.lark")
