"""Reads what a request demands of the content and of each tool's arguments: a value for the grammar, and a check."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from llguidance.gbnf_to_lark import any_to_lark

from farspan.common import guidance, limits
from farspan.common.errors import one_line
from farspan.common.lark_text import TooComplex
from farspan.parser_service.engine.schema import check_schema
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.inference_pb2 import ResponseFormat
from farspan.protos.v1.parser_pb2 import OutputCheck
from farspan.rpc.errors import check_limit, invalid, refusal
from farspan.services.api.custom_tools import PARAMETERS
from farspan.services.preprocessor.chat.render import json_object
from farspan.services.preprocessor.grammars.budget import Budget
from farspan.services.preprocessor.grammars.merging import merged
from farspan.services.preprocessor.grammars.patterns import Pattern, read_pattern
from farspan.services.preprocessor.grammars.regular import without_ambiguous_counts
from farspan.services.preprocessor.grammars.reply import Content, UserLark
from farspan.services.preprocessor.grammars.schemas import CleanSchema, Schema, clean_schema
from farspan.services.preprocessor.grammars.user_grammars import UserGrammar
from farspan.services.preprocessor.grammars.values import ANY, ANY_OBJECT, Constants, Object, String, Value

CONTENT_PARAM = "response_format"


@dataclass(slots=True)
class Arguments:
    """What is known of one tool's arguments."""

    parameters_json: str  # for the parser, which refuses a malformed schema
    value: Value = ANY_OBJECT
    check: OutputCheck | None = None
    grammar: UserGrammar | None = None  # if the grammar enforces it, the check is not needed


def is_binding(tool: Tool) -> bool:
    return tool.strict or tool.WhichOneof("input_format") is not None


def read_content(form: ResponseFormat, budget: Budget) -> tuple[Content | None, OutputCheck | None]:
    param = CONTENT_PARAM
    match form.WhichOneof("kind"):
        case "json_schema":
            schema = _strict_schema(json_object(form.json_schema, param), param, budget)
            is_trivial = schema.root in ({}, {"type": ["object"]})
            check = None if is_trivial else OutputCheck(param=param, json_schema=_as_text(schema.root))
            return _strict_value(schema, budget, param, is_call=False), check
        case "regex":
            pattern = _pattern(form.regex, param, budget, unicode_words=False)
            return String((without_ambiguous_counts(pattern.tree),)), OutputCheck(param=param, regex=pattern.python)
        case "choice":
            if not form.choice.texts:
                raise invalid(param, "must have at least one choice")
            return Constants(list(form.choice.texts)), None
        case "grammar":
            lark = _as_lark(form.grammar, param)
            return UserLark(lark), OutputCheck(param=param, lark=lark)
    return None, None


def read_arguments(tool: Tool, param: str, is_forced: bool, is_allowed: bool, budget: Budget) -> Arguments:
    """A schema that is not strict is never refused, and only a forced call follows it."""
    if kind := tool.WhichOneof("input_format"):
        return _custom_arguments(tool, kind, f"{param}.format", budget)
    param += ".parameters"
    given = json_object(tool.parameters_json, param) if tool.parameters_json.strip() else {"properties": {}}
    if tool.strict and is_allowed:
        schema = _strict_schema(given, param, budget)
        check = OutputCheck(tool=tool.name, param=param, json_schema=_as_text(schema.root))
        return Arguments(check.json_schema, _strict_value(schema, budget, param, is_call=True), check)
    if not (is_forced and is_allowed):
        with suppress(ValueError):
            check_schema(given)
            return Arguments(tool.parameters_json)
    try:
        schema = clean_schema(given, strict=False, budget=budget)
    except ValueError:
        return Arguments("")
    arguments = Arguments(_as_text(schema.root))
    with suppress(TooComplex):
        if is_forced and is_allowed and (value := merged(schema, budget, is_call=True, with_strings=False)).options:
            arguments.value = value
    return arguments


def _strict_schema(given: Schema, param: str, budget: Budget) -> CleanSchema:
    try:
        return clean_schema(given, strict=True, budget=budget)
    except ValueError as error:
        raise refusal(param, error, "is a bad schema: " * str(error).startswith("#")) from None


def _strict_value(schema: CleanSchema, budget: Budget, param: str, is_call: bool) -> Value:
    if is_call and "object" not in schema.root.get("type", ["object"]):
        raise invalid(param, "must describe an object")
    try:
        value = merged(schema, budget, is_call)
    except TooComplex:
        return ANY_OBJECT if is_call else ANY
    if not value.options:
        raise invalid(param, f"cannot be met: no {'object' if is_call else 'value'} fits it")
    return value


def _custom_arguments(tool: Tool, kind: str, param: str, budget: Budget) -> Arguments:
    check = OutputCheck(tool=tool.name, param=param)
    if kind == "input_regex":
        pattern = _pattern(tool.input_regex, param, budget, unicode_words=True)
        text, check.regex = String((without_ambiguous_counts(pattern.tree),)), pattern.python
    else:
        check_limit(param, len(tool.input_lark), limits.USER_GRAMMAR)
        try:
            text, check.lark = String(grammar=_user_grammar(tool.input_lark)), tool.input_lark
        except ValueError as error:
            raise invalid(param, f"is a bad grammar: {error}") from None
    return Arguments(PARAMETERS, Value([Object({"input": Value([text])}, frozenset({"input"}))]), check, text.grammar)


@lru_cache(16)
def _user_grammar(lark: str) -> UserGrammar | None:
    """None for a valid grammar that only llguidance can read."""
    guidance.text_matcher(lark)
    try:
        return UserGrammar(lark)
    except ValueError:
        return None


def _pattern(source: str, param: str, budget: Budget, unicode_words: bool) -> Pattern:
    try:
        pattern = read_pattern(source, unicode_words=unicode_words)
        budget.spend_on_pattern(len(pattern.python))
    except ValueError as error:
        raise refusal(param, error) from None
    return pattern


def _as_lark(grammar: str, param: str) -> str:
    check_limit(param, len(grammar), limits.USER_GRAMMAR)
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises nothing narrower
        raise invalid(param, f"is neither Lark, with a rule `start`, nor GBNF: {one_line(error)[:200]}") from None


def _as_text(schema: Schema) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
