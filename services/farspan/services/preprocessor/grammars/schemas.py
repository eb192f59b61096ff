"""Checks a JSON Schema, and rewrites it as the part that a grammar enforces.

xgrammar ignores keywords that it does not know, and takes an object or array that says nothing of its members to
have none. Neither may happen silently.
"""

import json
from collections.abc import Callable
from typing import Any

from farspan.common import limits
from farspan.common.limits import OverLimit
from farspan.parser_service.engine.schema import JSON_TYPES, resolve_ref
from farspan.services.preprocessor.grammars.patterns import check_pattern, without_inner_anchors

Schema = dict[str, Any]

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KEPT: dict[str, Any] = {
    "const": object,
    "enum": list,
    "required": list,
    "pattern": str,
    "format": str,
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), int | float),
    **dict.fromkeys(_COUNTS, int),
}
# Kept only if strict: xgrammar refuses some patterns, and in raw text a length rules out some characters.
_STRING_RULES = frozenset({"pattern", "minLength", "maxLength"})
_UNENFORCED = (
    *("not", "if", "contains", "uniqueItems", "multipleOf", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "$dynamicRef"),
)
_IMPLIED_TYPES = {"properties": "object", "additionalProperties": "object", "items": "array", "prefixItems": "array"}
_DEFINITIONS = "#/$defs/"
_NODE_BYTES = 8


class SchemaError(ValueError):
    """The error for a schema that cannot be enforced, worded to follow the field's name."""


class Budget:
    """Counts a grammar's bytes as it is written, since a small schema can stand for one of any size."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, num_bytes: int) -> None:
        self.spent += num_bytes
        if self.spent > limits.GRAMMAR.maximum:
            raise OverLimit(limits.GRAMMAR)

    def spend_on(self, value: Any) -> None:
        self.spend(len(json.dumps(value, ensure_ascii=False, separators=(",", ":"))))


def enforceable(schema: Any, strict: bool) -> Schema:
    """The part of `schema`, which has passed `check_schema`, that a grammar can enforce.

    The rest is refused if `strict`, or else left out. The targets of `$ref`s move to `$defs`.
    """
    rewriter = _Rewriter(strict)
    result = rewriter.rewrite(schema, "#", 0)
    definitions, levels = {}, 0
    for index, pointer in enumerate(rewriter.pointers):  # it grows meanwhile
        rewriter.deepest = 0
        definitions[f"d{index}"] = rewriter.rewrite(resolve_ref(schema, pointer), pointer, 0)
        _check(levels := levels + rewriter.deepest + 1, limits.DEFINITIONS_DEPTH, pointer[:200])
    return {**result, "$defs": definitions} if definitions else result


def referent(schema: Schema, root: Schema) -> Schema:
    """What the `$ref` of a part of an enforceable schema names."""
    found: Schema = root["$defs"][schema["$ref"].removeprefix(_DEFINITIONS)]
    return found


def with_lengths_rewritten(node: Any, rewrite: Callable[[int, int | None], Schema]) -> Any:
    """An enforceable schema in which each string with a length is `rewrite(minLength, maxLength)`."""
    if isinstance(node, list):
        return [with_lengths_rewritten(item, rewrite) for item in node]
    if not isinstance(node, dict) or isinstance(node.get("enum"), list):
        return node
    if node.get("type") == "string" and node.keys() & {"minLength", "maxLength"}:
        return {"type": "string", **rewrite(node.get("minLength", 0), node.get("maxLength"))}
    return {key: with_lengths_rewritten(value, rewrite) for key, value in node.items()}


def _check(size: int, limit: limits.Limit, path: str) -> None:
    if size > limit.maximum:
        raise OverLimit(limit, path)


class _Rewriter:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._indices: dict[str, int] = {}
        self._budget = Budget()
        self.deepest = 0
        self.pointers: list[str] = []

    def rewrite(self, node: Any, path: str, depth: int) -> Schema:
        path = path if len(path) <= 200 else "..." + path[-197:]
        _check(depth, limits.SCHEMA_DEPTH, path)
        self.deepest = max(self.deepest, depth)
        self._budget.spend(_NODE_BYTES)
        if node is True:
            return {}
        if not isinstance(node, dict):
            raise SchemaError(f"needs a schema at {path}")
        self._budget.spend(len(node))
        node = {key: value for key, value in node.items() if value is not None or key == "const"}
        for keyword in _UNENFORCED:
            if node.get(keyword, False) is not False:
                self._cannot_enforce(keyword, path)
        if node.get("nullable") is True:
            return {"anyOf": [self.rewrite({**node, "nullable": False}, path, depth + 1), {"type": "null"}]}
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            if keyword in node:
                return self._combination(node, keyword, path, depth)
        kind = node.get("type", next((kind for key, kind in _IMPLIED_TYPES.items() if key in node), None))
        if isinstance(kind, list) and kind and "enum" not in node and "const" not in node:
            return {"anyOf": [self.rewrite({**node, "type": one}, path, depth + 1) for one in kind]}
        result = self._plain_keywords(node, path)
        if "enum" in result or "const" in result:
            members = [result["const"]] if "const" in result else result["enum"]
            _check(max(len(it if isinstance(it, str) else json.dumps(it)) for it in members), limits.LITERAL, path)
            return {"enum": members}
        if kind is None:
            return {"type": "string", **result} if result.keys() & _STRING_RULES else {}
        if kind not in JSON_TYPES:
            raise SchemaError(f"has the unknown type {str(kind)[:40]!r} at {path}")
        if kind == "object":
            result |= self._members(node, path, depth)
        elif kind == "array":
            if "prefixItems" in node:
                result["prefixItems"] = self._each(node, "prefixItems", path, depth)
                _check(len(result["prefixItems"]), limits.SCHEMA_WIDTH, path)
            items = node.get("items", "prefixItems" not in node)
            result["items"] = items is not False and self.rewrite(items, f"{path}/items", depth + 1)
        return {"type": kind, **result}

    def _plain_keywords(self, node: Schema, path: str) -> Schema:
        result = {key: node[key] for key in _KEPT if key in node and (self._strict or key not in _STRING_RULES)}
        for keyword, value in result.items():
            if not isinstance(value, _KEPT[keyword]) or (keyword == "enum" and not value):
                raise SchemaError(f"has a bad {keyword} at {path}")
            if keyword in _COUNTS and value < 0:
                raise SchemaError(f"has a negative {keyword} at {path}")
            if keyword in _COUNTS:
                limit = limits.STRING_LENGTH_BOUND if keyword == "minLength" else limits.SCHEMA_BOUND
                _check(value, limit, f"{path}/{keyword}")
        if result:
            self._budget.spend_on(result)
        if "pattern" in result:
            check_pattern(result["pattern"], f"{path}/pattern")
            result["pattern"] = without_inner_anchors(result["pattern"])
            if result["pattern"] is None:
                self._cannot_enforce("a pattern with ^ or $ in the middle of an alternative", path)
        if result.keys() & _STRING_RULES:
            result.pop("format", None)  # xgrammar would follow it in their place
        for low, high in zip(_COUNTS[::2], _COUNTS[1::2], strict=True):
            if high in result and result.get(low, 0) > result[high]:
                raise SchemaError(f"has a {low} above its {high} at {path}")
        if "pattern" in result and result.keys() & {"minLength", "maxLength"}:
            self._cannot_enforce("pattern beside minLength or maxLength", path)
        return result

    def _members(self, node: Schema, path: str, depth: int) -> Schema:
        declared, required = node.get("properties", {}), node.get("required", [])
        if not isinstance(declared, dict) or not all(isinstance(key, str) for key in required):
            raise SchemaError(f"has bad properties or required at {path}")
        others, spent = node.get("additionalProperties", "properties" not in node), self._budget.spent
        others = others is not False and self.rewrite(others, f"{path}/additionalProperties", depth + 1)
        others_bytes = self._budget.spent - spent
        properties = {
            key: self.rewrite(value, f"{path}/properties/{key}", depth + 1)
            for key, value in declared.items()
            if value is not False
        }
        undeclared = [key for key in required if key not in properties]
        self._budget.spend(sum(map(len, declared)) + len(declared) + others_bytes * len(undeclared))
        properties |= {key: others or {} for key in undeclared}
        _check(len(properties), limits.SCHEMA_WIDTH, path)
        _check(max(map(len, properties), default=0), limits.LITERAL, path)
        return {"properties": properties, "additionalProperties": others}

    def _combination(self, node: Schema, keyword: str, path: str, depth: int) -> Schema:
        rest = {key: value for key, value in node.items() if key != keyword}
        beside = rest.keys() & {*_KEPT, *_IMPLIED_TYPES, "$ref", "allOf", "anyOf", "oneOf"}
        if beside or (keyword == "allOf" and isinstance(node[keyword], list) and len(node[keyword]) > 1):
            self._cannot_enforce(f"{keyword} beside {min(beside)}" if beside else "allOf with several schemas", path)
            return self.rewrite(rest, path, depth + 1)
        if keyword != "$ref":
            branches = self._each(node, keyword, path, depth)
            return branches[0] if len(branches) == 1 else {"anyOf": branches}
        pointer = node[keyword]
        if pointer not in self._indices:
            self._indices[pointer] = len(self.pointers)
            self.pointers.append(pointer)
        return {"$ref": f"{_DEFINITIONS}d{self._indices[pointer]}"}

    def _each(self, node: Schema, keyword: str, path: str, depth: int) -> list[Schema]:
        if not isinstance(node[keyword], list) or not node[keyword]:
            raise SchemaError(f"needs a list of schemas at {path}/{keyword}")
        return [self.rewrite(item, f"{path}/{keyword}/{i}", depth + 1) for i, item in enumerate(node[keyword])]

    def _cannot_enforce(self, what: str, path: str) -> None:
        if self._strict:
            raise SchemaError(f"uses {what} at {path}, which cannot be enforced")
