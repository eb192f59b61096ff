"""Finds what is wrong with a finished value. Nothing here bounds its own time."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from farspan.common import guidance
from farspan.common.string_formats import STRING_FORMATS


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """With `regex`, since `re` has no lookbehind of varying length."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield ValidationError("")


def _format(validator: Any, name: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and name in STRING_FORMATS and not regex.fullmatch(STRING_FORMATS[name], instance):
        yield ValidationError("")


def _multiple_of(validator: Any, step: float, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """In decimal, since in binary 0.07 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("")


def _unique_items(validator: Any, is_unique: bool, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """In linear time, where the library compares every pair of objects."""
    if is_unique and isinstance(instance, list) and len(set(map(_hashable, instance))) < len(instance):
        yield ValidationError("")


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _hashable(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value  # Python has True == 1


_Validator = validators.extend(
    Draft202012Validator,
    {"pattern": _pattern, "format": _format, "multipleOf": _multiple_of, "uniqueItems": _unique_items},
)


def find_problem(kind: str, rule: str, text: str, is_call: bool) -> str:
    """Words that follow "the reply", or "" if it passes. `kind` is the field of `OutputCheck` that holds `rule`."""
    if kind == "json_schema":
        return _schema_problem(json.loads(rule), text)
    if is_call and not isinstance(text := json.loads(text).get("input"), str):
        return "has no input"
    if kind == "regex":
        return "" if regex.fullmatch(rule, text) else "does not match the regex"
    return "" if guidance.accepts(guidance.text_matcher(rule), text) else "does not match the grammar"


def _schema_problem(schema: Any, text: str) -> str:
    try:
        value = json.loads(text)
    except ValueError:
        return "is not JSON"
    validator = _Validator(schema, registry=Registry())  # the default registry would fetch a remote $ref
    if (error := next(validator.iter_errors(value), None)) is None:
        return ""
    keywords = [error.validator or "false"]
    while error.context:  # of the branches, the one that got furthest says most
        error = max(error.context, key=lambda it: (len(it.path), it.validator not in ("type", "const", "enum")))
        keywords.append(error.validator or "false")
    if outer := [it for it in ("propertyNames", "then", "else") if it in error.absolute_schema_path]:
        keywords = [*outer, *keywords]
    place = "/".join(("#", *map(str, error.absolute_path)))[-200:]
    return f"breaks {' in '.join(dict.fromkeys(reversed(keywords)))} at {place}"
