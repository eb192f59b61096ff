"""Turns a clean schema into a `Value`, by merging `$ref`, `allOf` and the keywords beside each branch.

What cannot be merged is left out, so the value allows more than the schema does, and the final check finds the rest.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from farspan.common.lark_text import TooComplex
from farspan.common.string_formats import STRING_FORMATS
from farspan.parser_service.engine.schema import JSON_TYPES
from farspan.services.preprocessor.grammars.budget import Budget
from farspan.services.preprocessor.grammars.patterns import read_pattern
from farspan.services.preprocessor.grammars.regular import Tree, Union, found_in_text, text_tree
from farspan.services.preprocessor.grammars.schemas import BOUNDS, CleanSchema, Node, Schema, types_of
from farspan.services.preprocessor.grammars.values import (
    ANY,
    Array,
    Constants,
    Number,
    Object,
    Option,
    String,
    Value,
    children,
)

_MAX_PRODUCT = 256  # of the branches of several unions on one value
_MAX_WIDTH = 2048  # properties or prefixItems
_MAX_CONTAINERS = 16_384  # which also bounds how deep the compiler recurses
_MAX_COUNT = 1_000_000
_OBJECT: Schema = {"type": ["object"]}
# Our own keyword, for schemas that apply only sometimes. They constrain nothing, but their keys are allowed.
_MAYBE = "maybe"
_IMPLIED_TYPES = {
    **dict.fromkeys(("properties", "additionalProperties", "patternProperties", "required"), "object"),
    **dict.fromkeys(("propertyNames", "minProperties", "maxProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"), "array"),
    **dict.fromkeys(("pattern", "minLength", "maxLength", "format"), "string"),
    **dict.fromkeys(BOUNDS, "number"),
}

_Way = list[Schema]  # schemas that all apply, with their unions decided


def merged(schema: CleanSchema, budget: Budget, is_call: bool = False, with_strings: bool = True) -> Value:
    """Raises `TooComplex`. A call's arguments are an object. `with_strings`: their patterns and lengths count."""
    return _Merger(schema, budget, with_strings).run([schema.root, _OBJECT] if is_call else [schema.root], is_call)


@cache
def _format_tree(name: str) -> Tree:
    return read_pattern(STRING_FORMATS[name]).tree


def _gather(way: Iterable[Schema], keyword: str) -> list[Any]:
    return [node[keyword] for node in way if keyword in node]


def _counts(way: _Way, what: str) -> tuple[int, int | None]:
    at_most = min(_gather(way, f"max{what}"), default=None)
    at_least = min(max(_gather(way, f"min{what}"), default=0), _MAX_COUNT)
    return at_least, None if at_most is None or at_most > _MAX_COUNT else at_most


def _identity(value: Any) -> Any:
    return json.dumps(value, sort_keys=True) if isinstance(value, dict | list | bool) else (value,)


class _Merger:
    def __init__(self, schema: CleanSchema, budget: Budget, with_strings: bool) -> None:
        self._schema = schema
        self._budget = budget
        self._with_strings = with_strings
        self._values: dict[frozenset[int], Value] = {}  # by the ids of the schemas that apply
        self._pending: list[tuple[Value, list[Node]]] = []
        self._made: dict[tuple[Any, ...], Schema] = {}
        self._num_containers = 0

    def run(self, nodes: list[Node], is_call: bool) -> Value:
        root = self._value(nodes)
        for value, applying in self._pending:  # it grows meanwhile
            ways: list[_Way] = [[]]
            for node in applying:
                ways = self._product(ways, self._ways(node), node)
            value.options = _united([it for way in ways for it in self._options(way, is_call and value is root)])
        _prune([value for value, _ in self._pending])
        return root

    def _value(self, nodes: Iterable[Node]) -> Value:
        by_id: dict[int, Node] = {}
        for node in nodes:
            self._budget.spend(1)
            while isinstance(node, dict) and node.keys() == {"$ref"}:
                node = self._schema.referent(node)
            if node is not True and node != {}:
                by_id[id(node)] = node
        if not by_id:
            return ANY
        if (key := frozenset(by_id)) not in self._values:
            self._values[key] = Value()
            self._pending.append((self._values[key], list(by_id.values())))
        return self._values[key]

    def _make(self, keyword: str, nodes: Sequence[Node]) -> Schema:
        """The same object for the same arguments, so that recursion ends."""
        return self._made.setdefault((keyword, *map(id, nodes)), {keyword: list(nodes)})

    def _ways(self, node: Node) -> list[_Way]:
        self._budget.spend(1)
        if isinstance(node, bool):
            return [[]] if node else []
        ways: list[_Way] = [[] if "properties" in node else [node]]
        for keyword, given in node.items():  # in their order, which becomes that of the keys
            if keyword == "properties":
                ways = [[*way, node] for way in ways]
            elif keyword in ("$ref", "allOf"):
                for part in given if keyword == "allOf" else [self._schema.referent(node)]:
                    ways = self._product(ways, self._ways(part), part)
            elif keyword in ("anyOf", "oneOf"):
                branches = [way for branch in given for way in self._ways(branch)]
                ways = self._product(ways, branches, self._make("anyOf", given))
        return ways

    def _product(self, left: list[_Way], right: list[_Way], source: Node) -> list[_Way]:
        if min(len(left), len(right)) > 1 and len(left) * len(right) > _MAX_PRODUCT:
            right = [[self._make(_MAYBE, [source])]]
        self._budget.spend(len(right) * sum(map(len, left)) + len(left) * sum(map(len, right)))
        return [first + second for first in left for second in right]

    def _options(self, way: _Way, is_call: bool) -> list[Option]:
        types = set(JSON_TYPES)
        for names in _gather(way, "type"):
            types &= {*names, "integer"} if "number" in names else set(names)
        if lists := _gather(way, "enum") + [[constant] for constant in _gather(way, "const")]:
            return self._constants(lists, types)
        if len(types) == len(JSON_TYPES) and not _gather(way, "type"):
            types = self._implied_types(way) or types
        if len(types) == len(JSON_TYPES) and not any(node.keys() & _IMPLIED_TYPES for node in way):
            return ANY.options
        words = [None] * ("null" in types) + [True, False] * ("boolean" in types)
        options: list[Option | None] = [
            Constants(words) if words else None,
            _number(way, "number" not in types) if types & {"number", "integer"} else None,
            self._string(way) if "string" in types else None,
            self._array(way) if "array" in types else None,
            self._object(way, is_call) if "object" in types else None,
        ]
        return list(filter(None, options))

    def _implied_types(self, way: _Way) -> set[str]:
        if types := {_IMPLIED_TYPES[keyword] for node in way for keyword in node if keyword in _IMPLIED_TYPES}:
            return types
        maybe = self._reach(node for nodes in _gather(way, _MAYBE) for node in nodes)
        constants = _gather(maybe, "const") + [it for members in _gather(maybe, "enum") for it in members]
        return {name for names in [*_gather(maybe, "type"), *map(types_of, constants)] for name in names}

    def _constants(self, lists: list[list[Any]], types: set[str]) -> list[Option]:
        self._budget.spend(sum(map(len, lists)))
        shared = set.intersection(*(set(map(_identity, members)) for members in lists))
        members = [it for it in lists[0] if _identity(it) in shared and types_of(it) & types]
        plain = [it for it in members if not isinstance(it, dict | list)]
        containers = [self._constant(it) for it in members if isinstance(it, dict | list)]
        return [Constants(plain), *containers] if plain else containers

    def _constant(self, value: Any) -> Option:
        if not isinstance(value, dict | list):
            return Constants([value])
        self._count_container(len(value))
        if isinstance(value, list):
            return Array([Value([self._constant(item)]) for item in value], None, len(value))
        return Object({key: Value([self._constant(it)]) for key, it in value.items()}, frozenset(value))

    def _string(self, way: _Way) -> String | None:
        formats = tuple(map(_format_tree, dict.fromkeys(_gather(way, "format"))))
        if not self._with_strings:
            return String(formats)
        patterns = tuple(found_in_text(self._schema.patterns[it]) for it in dict.fromkeys(_gather(way, "pattern")))
        at_least, at_most = _counts(way, "Length")
        return String(patterns + formats, at_least, at_most) if at_most is None or at_least <= at_most else None

    def _array(self, way: _Way) -> Array:
        width = max(map(len, _gather(way, "prefixItems")), default=0)
        self._count_container(width)

        def item(index: int) -> Value:
            return self._value(
                first[index] if index < len(first := node.get("prefixItems", ())) else node.get("items", True)
                for node in way
            )

        return Array([item(index) for index in range(width)], item(width), *_counts(way, "Items"))

    def _object(self, way: _Way, is_call: bool) -> Object:
        conditional = [it for node in way for it in _conditional(node)]
        maybe = self._reach(conditional)
        required = dict.fromkeys(key for keys in _gather(way, "required") for key in keys)
        listed: dict[str, list[Node]] = {key: [] for table in _gather(way, "properties") for key in table}
        listed |= {key: [] for key in required}
        for table in _gather(maybe, "properties"):
            for key, member in table.items():
                listed.setdefault(key, []).append(member)
        needed = [keys for table in _gather(way + maybe, "dependentRequired") for keys in table.values()]
        for key in (key for keys in _gather(maybe, "required") + needed for key in keys):
            listed.setdefault(key, [])
        self._count_container(len(listed))

        members = {}
        for key, sometimes in listed.items():
            always = [self._member(node, key) for node in way]
            members[key] = self._value([*always, self._make(_MAYBE, sometimes)] if sometimes else always)
        result = Object(members, frozenset(required))
        at_least, at_most = _counts(way, "Properties")
        is_open = any(it is not False for it in _gather(way + maybe, "additionalProperties"))
        lists_keys = listed or any(_gather(way, "patternProperties")) or (is_call and _gather(way, "properties"))
        is_open = (
            is_open or at_least > len(listed) or not (lists_keys or False in _gather(way, "unevaluatedProperties"))
        )
        key_patterns = [it for table in _gather(way + maybe, "patternProperties") for it in table]
        if is_open or key_patterns:
            result.others = self._value(self._unlisted(node, is_open) for node in way)
            result.other_keys = self._keys(way, [] if is_open else key_patterns)
        result.min_others = max(0, at_least - len(listed))
        result.max_others = None if at_most is None else max(0, at_most - len(required))
        return result

    def _member(self, node: Schema, key: str) -> Node:
        found: Node | None = node.get("properties", {}).get(key)
        return self._unlisted(node, is_open=True) if found is None else found

    def _unlisted(self, node: Schema, is_open: bool) -> Node:
        """What `node` may demand of a key that it does not list. Which of its patterns the key has is not known."""
        others: Node = node.get("additionalProperties", is_open or not node.get("patternProperties"))
        if not node.get("patternProperties") or others is True:
            return others
        return self._make("anyOf", [*node["patternProperties"].values(), others])

    def _keys(self, way: _Way, patterns: list[str]) -> String:
        languages = [Union(tuple(found_in_text(self._schema.patterns[it]) for it in patterns))] if patterns else []
        for rule in _gather(way, "propertyNames"):
            if len(ways := self._ways(rule)) != 1:
                continue
            if lists := _gather(ways[0], "enum") + [[it] for it in _gather(ways[0], "const")]:
                self._budget.spend(sum(len(str(key)) for key in lists[0]))
                languages.append(Union(tuple(text_tree(str(key)) for key in lists[0])))
            elif keys := self._string(ways[0]):
                return String((*languages, *keys.languages), keys.at_least, keys.at_most)
        return String(tuple(languages))

    def _reach(self, nodes: Iterable[Node]) -> list[Schema]:
        """`nodes`, and every schema through which they describe the same value."""
        found: dict[int, Schema] = {}
        pending = list(nodes)
        for node in pending:
            self._budget.spend(1)
            if isinstance(node, dict) and id(node) not in found:
                found[id(node)] = node
                pending += [self._schema.referent(node)] if "$ref" in node else []
                pending += [*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ()), *_conditional(node)]
        return list(found.values())

    def _count_container(self, width: int) -> None:
        self._budget.spend(width)
        self._num_containers += 1
        if width > _MAX_WIDTH or self._num_containers > _MAX_CONTAINERS:
            raise TooComplex


def _united(options: list[Option]) -> list[Option]:
    """`options` with their constants in one. Raises `TooComplex` if too many branches would be followed at once."""
    constants = [value for option in options if isinstance(option, Constants) for value in option.values]
    others: list[Option] = [option for option in dict.fromkeys(options) if not isinstance(option, Constants)]
    num_optional = [len(it.members) - len(it.required) for it in others if isinstance(it, Object)]
    if (len(num_optional) > 1 and sum(num_optional) > _MAX_WIDTH) or len(others) > _MAX_WIDTH // 2:
        raise TooComplex
    return [Constants(constants), *others] if constants else others


def _conditional(node: Schema) -> list[Node]:
    branches = [node[keyword] for keyword in ("if", "then", "else") if keyword in node]
    return [*branches, *node.get("dependentSchemas", {}).values(), *node.get(_MAYBE, ())]


def _number(way: _Way, is_integer: bool) -> Number | None:
    choose = {keyword: min if keyword.endswith("aximum") else max for keyword in BOUNDS}
    bounds = {keyword: choose[keyword](given) for keyword in BOUNDS if (given := _gather(way, keyword))}
    lows, highs = ([bounds[it] for it in bounds if it.endswith(end)] for end in ("inimum", "aximum"))
    return None if lows and highs and max(lows) > min(highs) else Number(is_integer, bounds)


def _prune(values: list[Value]) -> None:
    """Removes what nothing finite fits, where a grammar would lead the model into a dead end."""
    empty = set(values)
    waiting: defaultdict[Value, list[tuple[Value, Option]]] = defaultdict(list)
    num_missing: dict[Option, int] = {}
    possible = []
    for value in values:
        for option in value.options:
            if (needs := _needs(option)) is None:
                continue
            num_missing[option] = len(needs := needs & empty)
            possible += [] if needs else [value]
            for need in needs:
                waiting[need].append((value, option))
    for value in possible:  # it grows meanwhile
        empty.discard(value)
        for parent, option in waiting.pop(value, ()):
            num_missing[option] -= 1
            possible += [] if num_missing[option] else [parent]
    for value in values:
        value.options = [option for option in value.options if num_missing.get(option) == 0]
        for option in value.options:
            if not empty.isdisjoint(children(option)):
                _drop_members(option, empty)


def _needs(option: Option) -> set[Value] | None:
    """The members that every instance has, or None if there can be no instance."""
    if isinstance(option, Array):
        if option.at_most is not None and option.at_least > option.at_most:
            return None
        return set(list(children(option))[: option.at_least])
    if not isinstance(option, Object):
        return set()
    needs = {option.members[key] for key in option.required}
    if not option.min_others:
        return needs
    has_room = option.max_others is None or option.min_others <= option.max_others
    return needs | {option.others} if option.others and has_room else None


def _drop_members(option: Option, empty: set[Value]) -> None:
    if isinstance(option, Array):
        size = next(index for index, item in enumerate(children(option)) if item in empty)
        option.first, option.rest = option.first[:size], None
    elif isinstance(option, Object):
        option.members = {key: member for key, member in option.members.items() if member not in empty}
        option.others = None if option.others in empty else option.others
