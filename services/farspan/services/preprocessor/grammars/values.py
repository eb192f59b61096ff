"""The values that a grammar allows, as unions of plain types. Every notation writes its grammar from these."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from farspan.services.preprocessor.grammars.regular import Tree
from farspan.services.preprocessor.grammars.schemas import Schema, types_of
from farspan.services.preprocessor.grammars.user_grammars import UserGrammar

# More optional keys than this may come in any order. Keeping their order costs the square of their number for each key.
MAX_ORDERED_KEYS = 256


@dataclass(eq=False, slots=True)
class Value:
    """A union, which may refer to itself through its members. With no options, nothing fits."""

    options: "list[Option]" = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Constants:
    values: list[Any]  # no arrays or objects


@dataclass(eq=False, slots=True)
class Number:
    is_integer: bool = False
    bounds: Mapping[str, float] = field(default_factory=dict)  # by keyword


@dataclass(eq=False, slots=True)
class String:
    languages: tuple[Tree, ...] = ()  # each matches all of it
    at_least: int = 0
    at_most: int | None = None
    grammar: UserGrammar | None = None  # in place of the others


@dataclass(eq=False, slots=True)
class Array:
    first: list[Value]
    rest: Value | None
    at_least: int = 0
    at_most: int | None = None


@dataclass(eq=False, slots=True)
class Object:
    """Its `members` in their order, then `others` under keys of the model's choice."""

    members: dict[str, Value]
    required: frozenset[str] = frozenset()
    others: Value | None = None
    other_keys: String = field(default_factory=String)
    min_others: int = 0
    max_others: int | None = None


Option: TypeAlias = Constants | Number | String | Array | Object

ANY = Value()
ANY.options += [Constants([None, True, False]), Number(), String(), Array([], ANY), Object({}, others=ANY)]
ANY_OBJECT = Value([Object({}, others=ANY)])


def children(option: Option) -> Iterator[Value]:
    if isinstance(option, Array):
        yield from option.first
        yield from filter(None, [option.rest])
    elif isinstance(option, Object):
        yield from option.members.values()
        yield from filter(None, [option.others])


def typing_schema(root: Value) -> Schema:
    """A schema with only the types of `root` and its members, by which the parser reads unquoted values."""
    values, indices = [root], {root: 0}

    def reference(value: Value) -> Schema:
        if value is ANY:
            return {}
        if value not in indices:
            indices[value] = len(values)
            values.append(value)
        return {"$ref": f"#/$defs/{indices[value]}"}

    def describe(option: Option) -> Schema:
        match option:
            case Constants(constants):
                return {
                    "type": sorted({min(types_of(it)) if type(it) is int else max(types_of(it)) for it in constants})
                }
            case Number(is_integer):
                return {"type": "integer" if is_integer else "number"}
            case Array():
                return {"type": "array", "prefixItems": list(map(reference, children(option)))}
            case Object(members, others=others):
                properties = {key: reference(member) for key, member in members.items()}
                return {"type": "object", "properties": properties, "additionalProperties": reference(others or ANY)}
        return {"type": "string"}

    definitions = {str(index): {"anyOf": list(map(describe, value.options))} for index, value in enumerate(values)}
    return {"$ref": "#/$defs/0", "$defs": definitions}
