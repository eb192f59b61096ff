"""Arguments that are written as tags around raw text.

xgrammar's own styles for these allow blanks around a string, which would become part of its value.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from farspan.common.limits import SCHEMA_DEPTH, OverLimit
from farspan.services.preprocessor.grammars import formats as f
from farspan.services.preprocessor.grammars.formats import Format
from farspan.services.preprocessor.grammars.schemas import Budget, Schema, SchemaError, referent

_FORMAT_BYTES = 32  # the least that a format takes, beside its own text
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\w+)"')
_FREE_DEPTH = 3  # of elements whose schema says nothing


@dataclass(frozen=True, slots=True)
class Tags:
    opener: str  # KEY stands for the key
    closer: str
    enders: tuple[str, ...]  # what a parser may take for the end of a string
    nests: bool = False  # objects and arrays are elements too, where other dialects write JSON
    lead: str = ""  # optional layout, before an argument and in place of ~ in the opener

    def __call__(self, schema: Schema) -> Format:
        return _Writer(self, schema).arguments()


class _Writer:
    def __init__(self, tags: Tags, root: Schema) -> None:
        self._tags = tags
        self._root = root
        self._budget = Budget()
        self._open_refs: list[str] = []

    def arguments(self) -> Format:
        return f.sequence(self._members(self._root, _FREE_DEPTH), self._lead())

    def _members(self, schema: Schema, free_depth: int) -> Format:
        if "anyOf" in schema or "$ref" in schema:
            return f.either(self._members(branch, free_depth) for branch in self._branches(schema))
        required = set(schema.get("required", ()))
        parts = []
        for key, value in schema.get("properties", {}).items():
            member = self._element(self._text(key), self._value(value, free_depth))
            parts.append(member if key in required else f.optional(member))
        # Beside declared keys, a free one could repeat a key and replace its value.
        if not parts and (others := schema.get("additionalProperties", {})) is not False:
            member = self._element(f.regex(r'[^<>"/\n\]][^<>"\n\]]*'), self._value(others, free_depth - 1))
            parts.append(f.repeat(member, schema.get("minProperties", 0), schema.get("maxProperties", -1)))
        return f.sequence(*parts)

    def _element(self, key: Format, value: Format) -> Format:
        def spell(tag: str) -> list[Format | str]:
            before, has_key, after = tag.partition("KEY")
            first, has_lead, second = after.partition("~")
            return [before, key if has_key else "", first, self._lead() if has_lead else "", second]

        self._budget.spend(3 * _FORMAT_BYTES)
        return f.sequence(self._lead(), *spell(self._tags.opener), value, *spell(self._tags.closer))

    def _text(self, text: str) -> Format:
        self._budget.spend(_FORMAT_BYTES + len(text))
        return f.text(text)

    def _lead(self) -> Format | str:
        return self._tags.lead and f.optional(f.text(self._tags.lead))

    def _value(self, schema: Schema, free_depth: int) -> Format:
        self._budget.spend(_FORMAT_BYTES + len(schema.get("pattern", "")))
        if "$ref" in schema:
            return self._reference(schema, free_depth)
        if "anyOf" in schema:
            return f.either(self._value(branch, free_depth) for branch in schema["anyOf"])
        if "enum" in schema:
            return f.either(self._text(self._literal(value)) for value in schema["enum"])
        kind = schema.get("type")
        if kind is None and self._tags.nests and free_depth > 0:
            return f.either([self._string(schema), self._members({}, free_depth)])
        if kind in (None, "string"):
            return self._string(schema)
        if self._tags.nests and kind == "object":
            return self._members(schema, free_depth)
        if self._tags.nests and kind == "array":
            return self._items(schema, free_depth)
        return f.json_value(self._with_definitions(schema))

    def _reference(self, schema: Schema, free_depth: int) -> Format:
        if schema["$ref"] in self._open_refs:  # a structural tag cannot refer to itself, but a schema in it can
            return f.json_value(self._with_definitions(schema), "minimax_m3_xml" if self._tags.nests else "json")
        if len(self._open_refs) >= SCHEMA_DEPTH.maximum:
            raise OverLimit(SCHEMA_DEPTH)
        self._open_refs.append(schema["$ref"])
        value = self._value(referent(schema, self._root), free_depth)
        self._open_refs.pop()
        return value

    def _branches(self, schema: Schema) -> list[Schema]:
        branches = [referent(one, self._root) if "$ref" in one else one for one in schema.get("anyOf", [schema])]
        if any(branch.get("type", "object") != "object" or branch.keys() & {"$ref", "anyOf"} for branch in branches):
            raise SchemaError("must describe an object")
        return branches

    def _items(self, schema: Schema, free_depth: int) -> Format:
        def item(kind: Schema) -> Format:
            return self._element(f.text("item"), self._value(kind, free_depth))

        parts = [item(kind) for kind in schema.get("prefixItems", ())]
        at_most = max(0, schema["maxItems"] - len(parts)) if "maxItems" in schema else -1
        if schema["items"] is not False and at_most:
            parts.append(f.repeat(item(schema["items"]), max(0, schema.get("minItems", 0) - len(parts)), at_most))
        return f.sequence(*parts)

    def _string(self, schema: Schema) -> Format:
        if "pattern" in schema:
            return f.regex(schema["pattern"])
        at_least, at_most = schema.get("minLength", 0), schema.get("maxLength")
        if not at_least:
            return f.any_text(self._tags.enders, at_most)
        # The characters that make up the minimum must not be able to spell the closer.
        first, second = (f"\\x{ord(char):02x}" for char in self._tags.enders[0][:2])
        if at_most is None:
            start = f.regex(f"([^{first}]|{first}[^{first}{second}]){{{at_least}}}")
            return f.sequence(start, f.any_text(self._tags.enders))
        return f.sequence(f.regex(f"[^{first}]{{{at_least}}}"), f.any_text(self._tags.enders, at_most - at_least))

    def _literal(self, value: Any) -> str:
        if not self._tags.nests or not isinstance(value, dict | list):
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        pairs = value.items() if isinstance(value, dict) else (("item", item) for item in value)
        opener, closer = self._tags.opener, self._tags.closer
        return "".join(opener.replace("KEY", k) + self._literal(v) + closer.replace("KEY", k) for k, v in pairs)

    def _with_definitions(self, schema: Schema) -> Schema:
        """`schema` with only the `$defs` that it reaches, or a grammar would grow as values times definitions."""
        definitions: Schema = {}
        pending = [schema]
        while pending:
            self._budget.spend_on(part := pending.pop())
            for name in _REFERENCE.findall(json.dumps(part)):
                if name not in definitions and name in self._root.get("$defs", ()):
                    definitions[name] = self._root["$defs"][name]
                    pending.append(definitions[name])
        return {**schema, "$defs": definitions} if definitions else schema
