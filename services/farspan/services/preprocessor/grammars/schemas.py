"""Rewrites a JSON Schema of any draft as a well-formed one of 2020-12, with only the keywords that constrain."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from farspan.common import limits
from farspan.common.limits import OverLimit
from farspan.common.string_formats import STRING_FORMATS
from farspan.parser_service.engine.schema import JSON_TYPES, check_schema, resolve_ref
from farspan.services.preprocessor.grammars.budget import Budget
from farspan.services.preprocessor.grammars.patterns import MAX_PYTHON_CHARS, read_pattern
from farspan.services.preprocessor.grammars.regular import Tree

Schema = dict[str, Any]
Node = Schema | bool

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = frozenset(end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains"))
_ONE_SCHEMA = frozenset(
    {"items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_TYPE_ALIASES = {"int": "integer", "long": "integer", "float": "number", "double": "number", "bool": "boolean"}
_TYPE_ALIASES |= {"str": "string", "list": "array", "tuple": "array", "dict": "object"}
_PYTHON_TYPES = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_DEFINITIONS = "#/$defs/"


@dataclass(frozen=True, slots=True)
class CleanSchema:
    """Every `$ref` names a member of the root's `$defs`, and patterns are in Python's syntax."""

    root: Schema
    patterns: dict[str, Tree]

    def referent(self, node: Schema) -> Node:
        found: Node = self.root["$defs"][node["$ref"].removeprefix(_DEFINITIONS)]
        return found


def clean_schema(schema: Schema, strict: bool, budget: Budget) -> CleanSchema:
    """A malformed keyword is left out, or if `strict` raises `ValueError`, in words that follow the field's name."""
    cleaner = _Cleaner(schema, strict, budget)
    root = cleaner.clean(schema, "#")
    assert isinstance(root, dict)
    definitions = {}
    for index, (target, path) in enumerate(cleaner.targets):  # it grows meanwhile
        definitions[f"d{index}"] = cleaner.clean(target, path)
    root = root | {"$defs": definitions} if definitions else root
    check_schema(root)
    clean, known = CleanSchema(root, cleaner.patterns), dict[int, set[str]]()
    for node in cleaner.typed_combinations:
        _possible_types(node, clean, known)
    return clean


def _possible_types(node: Node, schema: CleanSchema, known: dict[int, set[str]]) -> set[str]:
    """Drops a `type` that contradicts the `$ref` or the branches beside it, as generated schemas often have."""
    if isinstance(node, bool):
        return set(JSON_TYPES)
    if id(node) not in known:
        types = set(JSON_TYPES)
        for part in [*node.get("allOf", ()), *([schema.referent(node)] if "$ref" in node else ())]:
            types &= _possible_types(part, schema, known)
        for branches in filter(None, (node.get("anyOf"), node.get("oneOf"))):
            types &= set().union(*(_possible_types(branch, schema, known) for branch in branches))
        own = {*node.get("type", JSON_TYPES)}
        own |= {"integer"} if "number" in own else set()
        if types.isdisjoint(own):
            node.pop("type", None)
        known[id(node)] = types & own or types
    return known[id(node)]


def types_of(value: Any) -> set[str]:
    if isinstance(value, float) or type(value) is int:
        return {"number", "integer"} if isinstance(value, int) or value.is_integer() else {"number"}
    return {_PYTHON_TYPES[type(value)]}


class _Cleaner:
    def __init__(self, root: Schema, strict: bool, budget: Budget) -> None:
        self._budget = budget
        self._root = root
        self._strict = strict
        self._ref_hides_siblings = "/draft-0" in str(root.get("$schema"))
        self._indices: dict[int, int] = {}  # by the id of a target
        self._translations: dict[str, str] = {}
        self._num_nodes = 0
        self.targets: list[tuple[Any, str]] = []
        self.patterns: dict[str, Tree] = {}
        self.typed_combinations: list[Schema] = []

    def clean(self, node: Any, path: str) -> Node:
        path = path if len(path) <= 200 else "..." + path[-197:]
        self._num_nodes += 1
        if self._num_nodes > limits.SCHEMA_NODES.maximum:
            raise OverLimit(limits.SCHEMA_NODES)
        if not isinstance(node, dict):
            if self._strict and not isinstance(node, bool):
                raise ValueError(f"needs a schema at {path}")
            return node is not False
        is_nullable, result = node.get("nullable") is True, Schema()
        if self._ref_hides_siblings and isinstance(node.get("$ref"), str):
            node = {"$ref": node["$ref"]}
        for keyword, value in node.items():
            if value is not None or keyword == "const":
                try:
                    result |= self._keyword(keyword, value, node, path)
                except ValueError as error:
                    is_too_large = isinstance(error, OverLimit) and error.limit is limits.SCHEMA_NODES
                    if is_too_large or (self._strict and not _is_idle(keyword, node)):
                        raise
        _reconcile(result, node)
        if "type" in result and not result.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")):
            self.typed_combinations.append(result)
        return {"anyOf": [result, {"type": ["null"]}]} if is_nullable else result

    def _keyword(self, keyword: str, value: Any, node: Schema, path: str) -> Schema:
        def expect(is_right: object) -> None:
            if not is_right:
                raise ValueError(f"has a bad {keyword} at {path}")

        def each(items: list[Any]) -> list[Node]:
            return [self.clean(item, f"{path}/{keyword}/{index}") for index, item in enumerate(items)]

        if keyword in ("const", "enum"):
            expect(keyword == "const" or (isinstance(value, list) and value))
            expect(_is_finite(value))
            return {keyword: value}
        if keyword == "items" and isinstance(value, list):
            rest = node.get("additionalItems")
            after = {"items": self.clean(rest, f"{path}/additionalItems")} if isinstance(rest, dict | bool) else {}
            return {"prefixItems": each(value), **after} if value else after
        if keyword in _ONE_SCHEMA:
            return {keyword: self.clean(value, f"{path}/{keyword}")}
        if value is False or (value is True and keyword in (*_COUNTS, "minimum", "maximum")):
            return {}
        if keyword in _SCHEMA_LISTS:
            expect(isinstance(value, list) and value)
            return {keyword: each(value)}
        if keyword in ("properties", "patternProperties"):
            expect(isinstance(value, dict))
            spell = str if keyword == "properties" else lambda key: self._pattern(key, f"{path}/{keyword}")
            members = {key: it for key, it in value.items() if it is not None or self._strict}
            return {keyword: {spell(key): self.clean(it, f"{path}/{keyword}/{key}") for key, it in members.items()}}
        if keyword in _DEPENDENCIES:
            expect(isinstance(value, dict))
            return self._dependencies(node, f"{path}/{keyword}")
        if keyword in _REFERENCES:
            return {"$ref": self._reference(value, path)}
        if keyword in BOUNDS or keyword in _COUNTS:
            if value is True and keyword.startswith("exclusive"):  # draft 4's flag on the plain bound
                return (
                    {} if (bound := _number(node.get(keyword.replace("exclusiveM", "m")))) is None else {keyword: bound}
                )
            expect((number := _number(value)) is not None)
            assert number is not None
            expect(number > 0 if keyword == "multipleOf" else keyword in BOUNDS or (number >= 0 and number % 1 == 0))
            return {keyword: number if keyword in BOUNDS else int(number)}
        if keyword == "required" and value is not True:
            expect(isinstance(value, list) and all(isinstance(key, str) for key in value))
            return {keyword: list(dict.fromkeys(value))}
        if keyword == "pattern":
            expect(isinstance(value, str))
            return {keyword: self._pattern(value, f"{path}/pattern")}
        if keyword == "type":
            return self._type(value, path)
        is_kept = keyword == "uniqueItems" or (keyword == "format" and str(value) in STRING_FORMATS)
        return {keyword: value} if is_kept else {}

    def _type(self, value: Any, path: str) -> Schema:
        names = [str(name) for name in (value if isinstance(value, list) else [value])]
        if not self._strict:
            names = [_TYPE_ALIASES.get(name.lower(), name.lower()) for name in names]
        if "any" in names or not names:
            return {}
        if unknown := [name for name in names if name not in JSON_TYPES]:
            raise ValueError(f"has the unknown type {unknown[0][:40]!r} at {path}")
        return {"type": list(dict.fromkeys(names))}

    def _dependencies(self, node: Schema, path: str) -> Schema:
        result: Schema = {}
        for table in (node[keyword] for keyword in _DEPENDENCIES if isinstance(node.get(keyword), dict)):
            for key, value in table.items():
                if isinstance(value, list | str):
                    keys = [value] if isinstance(value, str) else list(map(str, value))
                    result.setdefault("dependentRequired", {})[key] = keys
                else:
                    result.setdefault("dependentSchemas", {})[key] = self.clean(value, f"{path}/{key}")
        return result

    def _pattern(self, source: str, path: str) -> str:
        if source not in self._translations:
            self._budget.spend_on_pattern(len(source))
            try:
                pattern = read_pattern(source)
            except OverLimit as error:
                self._budget.spend_on_pattern(MAX_PYTHON_CHARS)
                raise OverLimit(error.limit, path) from None
            except ValueError as error:
                raise ValueError(f"{error} at {path}") from None
            self._translations[source], self.patterns[pattern.python] = pattern.python, pattern.tree
        self._budget.spend_on_pattern(len(self._translations[source]))
        return self._translations[source]

    def _reference(self, reference: Any, path: str) -> str:
        name = str(reference)
        document, _, fragment = name.partition("#")
        try:
            if name.startswith("#/") or name in ("#", ""):
                target = resolve_ref(self._root, name or "#", path)
            elif (target := self._named.get(name)) is None:
                base = self._named.get(document)
                target = resolve_ref(base or self._root, f"#{fragment}" if base else reference, path)
        except ValueError as error:
            raise ValueError(f"is a bad schema: {error}") from None
        if id(target) not in self._indices:
            self._indices[id(target)] = len(self.targets)
            self.targets.append((target, name))
        return f"{_DEFINITIONS}d{self._indices[id(target)]}"

    @cached_property
    def _named(self) -> dict[str, Schema]:
        """The subschemas that have an id or an anchor."""
        named: dict[str, Schema] = {}
        pending: list[Any] = [self._root]
        for node in pending:
            if isinstance(node, dict):
                for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                    if isinstance(name := node.get(keyword), str):
                        named.setdefault(prefix + name.removesuffix("#"), node)
            children = node.values() if isinstance(node, dict) else node
            pending += (child for child in children if isinstance(child, dict | list))
        return named


def _is_idle(keyword: str, node: Schema) -> bool:
    """Whether a keyword has no bearing where it stands, so that a malformed one is no reason to refuse the schema."""
    if keyword == "pattern":
        is_implied = node.keys() & {"enum", "const", "properties", "additionalProperties", "items", "prefixItems"}
        return "string" not in str(node.get("type") or ("" if is_implied else "string"))
    needs = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}.get(keyword)
    return needs is not None and needs not in node


def _reconcile(result: Schema, node: Schema) -> None:
    """Reads draft 3's `required`, and settles the contradictions whose intent is clear."""
    declared = node["properties"] if "properties" in result else {}
    if flagged := [key for key, it in declared.items() if isinstance(it, dict) and it.get("required") is True]:
        result["required"] = list(dict.fromkeys([*result.get("required", ()), *flagged]))
    if result.get("additionalProperties") is False and "patternProperties" not in result:
        for key in result.get("required", ()):
            result.setdefault("properties", {}).setdefault(key, True)
    members = [result["const"]] if "const" in result else result.get("enum")
    if members and "type" in result and not any(types_of(member) & set(result["type"]) for member in members):
        del result["type"]


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    is_number = type(value) is int or (isinstance(value, float) and math.isfinite(value))
    return value if is_number else None


def _is_finite(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True
