"""Schemas, as a response_format and in every dialect: what is allowed, what is denied, and what fails at the end."""

import enum
import json
from typing import Annotated

import pydantic
import pytest

from benchmarks.harness.constrained import Constrained, with_forced_call, with_schema
from farspan.common import limits
from farspan.parser_service.engine.dialects import DIALECTS
from farspan.rpc.errors import RequestError

CODE = 'def f():\n    print("hi <b> ]", "\\\\")\n\x7f'
ALL = [None, *DIALECTS]
DENIED = "denied"


def outcomes(schema, values, name, strict=True):
    """For each value under the key v: True if it comes back equal, DENIED, or the final check's error."""
    root = {"type": "object", "properties": {"v": schema}, "required": ["v"], "$defs": schema.get("$defs", {})}
    request = Constrained(with_forced_call(root, strict), name) if name else Constrained(with_schema(root))
    for value in values:
        text = DIALECTS[name].write_calls([("f", {"v": value})]) if name else json.dumps({"v": value})
        if not request.allows(text):
            yield DENIED
            continue
        parsed = request.parse(text)
        yield parsed.error or json.loads(parsed.choice.tool_calls[0].arguments_json if name else text) == {"v": value}


TREE = {"properties": {"kids": {"additionalProperties": {"$ref": "#/$defs/Tree"}}, "n": {"type": "integer"}}}
PETS = {"anyOf": [{"properties": {"cat": {"type": "integer"}}}, {"properties": {"dog": {"type": "boolean"}}}]}
ENFORCED = {
    "a maximum length": ({"type": "string", "maxLength": 2000}, [CODE, "", "é" * 2000], ["a" * 2001]),
    "a minimum length": ({"type": "string", "minLength": 200}, [CODE * 9, "<" * 200], ["a" * 199]),
    "a prefix": ({"pattern": "^src/"}, ["src/", "src/" + CODE], ["a/src/"]),
    "a pattern anywhere": ({"pattern": r"\d{2,}|^x$"}, ["a12b\n", "x"], ["a1b", "xx"]),
    "a pattern and a length": ({"pattern": r"^\p{Lu}(?i:[a-c]+)$", "maxLength": 3}, ["AaB"], ["Aabc", "aa"]),
    "a format": ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "today"]),
    "a bound with no type": ({"minimum": 100}, [100, 250.5], [3]),
    "exponents": ({"type": "number", "minimum": 0, "maximum": 1}, [1e-05, 0.5, 1], [1.5, 1e20, -1e-05]),
    "a multiple": ({"type": "number", "multipleOf": 0.01}, [0.07, 3], [0.075]),
    "draft 4": ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "a type beside branches": (
        {"type": "object", "anyOf": [{"required": ["left"]}, {"required": ["right"]}]},
        [{"left": "a"}, {"right": "b"}],
        [[4, 8], {}],
    ),
    "allOf": (
        {
            "allOf": [
                {"properties": {"a": {"type": "integer"}}},
                {"properties": {"a": {"maximum": 3}, "b": {"const": 1}}},
            ]
        },
        [{"a": 3, "b": 1}, {}],
        [{"a": 4}, {"a": 1.5}, {"c": 1}],
    ),
    "a tuple": (
        {"items": [{"type": "integer"}, {"type": "boolean"}], "additionalItems": False},
        [[1, True], [1]],
        [[True]],
    ),
    "patterned keys": (
        {"properties": {"a": {"type": "boolean"}}, "patternProperties": {"^x-": {"type": "integer"}}},
        [{"a": True, "x-1": 1, "x-2": 2}],
        [{"y": 1}, {"x-1": "s"}],
    ),
    "a recursive map": (
        {"$ref": "#/$defs/Tree", "$defs": {"Tree": TREE}},
        [{"kids": {"a": {"kids": {"b": {"kids": {"c": {"kids": {"d": {"n": 1}}}}}}}}}],
        [{"kids": {"a": {"n": "one"}}}],
    ),
    "a union behind a $ref": (
        {"$ref": "#/$defs/P", "$defs": {"P": PETS}},
        [{"cat": 1}, {"dog": True}],
        [{"cat": True}],
    ),
    "nullable": ({"items": {"type": "integer"}, "nullable": True}, [[1]], ["x"]),
    "a type that contradicts a $ref": (
        {"type": "object", "$ref": "#/$defs/N", "$defs": {"N": {"type": "integer"}}},
        [1],
        [{}],
    ),
    "idle keywords": ({"type": "integer", "pattern": "(", "then": 3, "minContains": "x"}, [1], ["x"]),
    "constants": ({"enum": ["auto", 1, 12, [1, "a"]]}, ["auto", 1, 12], [2, "aut"]),
    "what nothing fits": ({"properties": {"a": {"minimum": 2, "maximum": 1}, "b": False}}, [{}], [{"a": 1}, {"b": 1}]),
}
CHECKED = {
    "uniqueItems": ({"items": {"type": "integer"}, "uniqueItems": True}, [1, 2], [1, 1]),
    "pattern": ({"pattern": "^(?!-)[a-c-]{3}$"}, "b--", "--b"),
    "not": ({"type": "integer", "not": {"const": 3}}, 4, 3),
    "oneOf": ({"oneOf": [{"type": "integer"}, {"minimum": 5}]}, 4, 6),
    "contains": ({"items": {"type": "integer"}, "contains": {"const": 1}}, [2, 1], [2]),
    "maxLength": ({"type": "string", "maxLength": 9000}, "a" * 9000, "a" * 9001),
    "dependentRequired": ({"properties": {"a": {}}, "dependencies": {"a": ["b"]}}, {"a": "x", "b": "y"}, {"a": "x"}),
    "required in then": (
        {
            "properties": {"a": {}},
            "if": {"required": ["a"]},
            "then": {"properties": {"b": {"type": "integer"}}, "required": ["b"]},
        },
        {"a": "x", "b": 1},
        {"a": "x"},
    ),
}


@pytest.mark.parametrize("case", ENFORCED)
def test_what_can_be_enforced_is_and_no_valid_value_is_altered(case):
    schema, good, bad = ENFORCED[case]
    for name in ALL:
        assert list(outcomes(schema, good + bad, name)) == [True] * len(good) + [DENIED] * len(bad), name


@pytest.mark.parametrize("keyword", CHECKED)
def test_the_rest_is_served_and_a_value_that_breaks_it_fails_by_name(keyword):
    schema, good, bad = CHECKED[keyword]
    for name in (None, "minimax_m3", "gemma4"):
        passed, error = outcomes(schema, [good, bad], name)
        assert passed is True and error.endswith(f"breaks {keyword} at #/v"), name
        assert error.startswith("tools[0].parameters" if name else "response_format")


@pytest.mark.parametrize(
    "schema", [{"type": "integer", "nullable": True}, {"type": ["string", "null"], "minLength": 9}]
)
def test_null_is_allowed_where_the_schema_has_it(schema):
    for name in (None, "mimo", "gemma4"):
        assert list(outcomes(schema, [None], name)) == [True]


def test_a_count_that_may_start_anywhere_is_left_to_the_check():
    passed, error, denied = outcomes({"pattern": "a.{20}b$"}, ["aa" + "x" * 20 + "b", "axb", "x" * 21 + "b"], None)
    assert (passed, denied) == (True, DENIED) and "breaks pattern" in error
    assert list(outcomes({"pattern": r"^[a-z.]+\.[a-z]{2,20}$"}, ["a.b.cd", "a." + "b" * 21], None)) == [True, DENIED]


def test_every_spelling_of_a_json_string_is_allowed_and_only_json():
    request = Constrained(with_schema({"type": "string", "minLength": 2, "maxLength": 3, "pattern": "^.+$"}))
    assert all(map(request.allows, ['"\\u00e9\\/"', '"\\ud83d\\ude00ab"', '"é\\t\\u0001"']))
    assert not any(map(request.allows, ['"a\tb"', '"a"b"', '"\\ud83da"', '"\\ud83d\\ude00"', '"a\\nb"']))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Order(pydantic.BaseModel):
    tags: set[str]
    counts: dict[Colour, int]
    step: Annotated[int, pydantic.Field(multiple_of=5)]
    code: Annotated[str, pydantic.Field(pattern="^[A-Z]+$", max_length=4)]
    essay: Annotated[str, pydantic.Field(min_length=200)]


@pytest.mark.parametrize("name", ALL)
def test_pydantics_types_are_served(name):
    good = {"tags": ["a", "b"], "counts": {"blue": 1, "red": 2}, "step": -15, "code": "AB", "essay": "x" * 200}
    changes = [{"counts": {"green": 1}}, {"step": 7}, {"code": "ABCDE"}, {"essay": "x"}, {"tags": ["a", "a"]}]
    found = list(outcomes(Order.model_json_schema(), [good, *(good | it for it in changes)], name))
    assert found[:-1] == [True, *[DENIED] * 4] and "uniqueItems at #/v/tags" in found[-1]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "int"}, 7, "x"),
        ({"type": "varchar"}, "x", None),
        ({"$ref": "#/nowhere"}, "x", None),
        ({"type": "integer", "minimum": "1"}, 1, 0),
        ({"type": "integer", "exclusiveMinimum": True}, 0, "x"),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 2**64 - 1, -1),
        ({"type": "array", "items": [{"type": "integer"}]}, [1], ["x"]),
        ({"properties": {"a": {"type": "integer", "required": True}}}, {"a": 1}, {}),
        ({"type": "boolean", "enum": []}, True, 1),
        ({"type": "string", "pattern": "(", "maxLength": -1, "anyOf": 3}, "x", None),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "x", None),
        ({"$ref": "#/properties/v"}, "x", None),
        ({"items": {"type": "integer"}, "uniqueItems": True}, [1, 1], ["x"]),
    ],
)
def test_a_tool_that_is_not_strict_is_followed_as_far_as_it_is_understood(schema, good, bad):
    for name in ("minimax_m3", "mimo", "hermes"):
        assert list(outcomes(schema, [good], name, strict=False)) == [True]
        assert bad is None or list(outcomes(schema, [bad], name, strict=False)) == [DENIED]
        unforced = Constrained({"tools": with_forced_call({"properties": {"v": schema}}, False)["tools"]}, name)
        parsed = unforced.parse(DIALECTS[name].write_calls([("f", {"v": good})]))
        assert not parsed.error and parsed.choice.tool_calls[0].complete


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "text"}}}, "unknown type 'text' at #/properties/a"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "no value fits"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value fits"),
        ({"enum": []}, "bad enum"),
        ({"properties": []}, "bad properties"),
        ({"pattern": "(secret"}, r"bad pattern \(a parenthesis is not closed, at character 7\) at #/pattern"),
        ({"pattern": "(" * 33 + ")" * 33}, "limit of 32 nested groups"),
        ({"pattern": r"\p{L}" * 3000}, "over the limit"),
        ({"$ref": "#"}, "cycle"),
        ({"items": {"$ref": "#/nowhere"}}, "points at nothing"),
        ({"items": {"$ref": "other.json"}}, "must be local"),
    ],
)
def test_a_malformed_schema_is_refused_by_name(schema, cause):
    with pytest.raises(RequestError, match=f"^response_format .*{cause}"):
        Constrained(with_schema(schema))


def keys_of(count, schema):
    return {"properties": {f"k{number}": schema for number in range(count)}}


def test_a_long_chain_of_references_fits_on_the_stack():
    links = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(3000)} | {"3000": {}}
    request = Constrained(with_schema({"$ref": "#/$defs/0", "$defs": links}))
    assert request.allows('{"a": {"a": {}}}') and not request.allows('{"a": {"b": {}}}')


@pytest.mark.parametrize("name", [None, "minimax_m3"])
def test_thousands_of_optional_properties_deny_no_valid_object(name):
    schema = keys_of(2048, {"type": "integer"}) | {"maxProperties": 3, "required": ["k1"]}
    values = [{"k0": 0, "k1": 1, "k2047": 1}, {"k1": "x"}, {"k2": 2}, {f"k{number}": 1 for number in range(4)}]
    *found, error = outcomes(schema, values, name)
    assert found == [True, DENIED, DENIED] and "maxProperties" in error


def test_thousands_of_tools_or_branches_deny_no_valid_call():
    tools = [{"function": {"name": f"f{number}"}} for number in range(limits.TOOLS.maximum)]
    request = Constrained({"tools": tools, "tool_choice": "required"}, "hermes")
    assert request.allows(DIALECTS["hermes"].write_calls([("f7", {}), ("f4000", {})]))
    for count, width in ((8, 256), (1000, 2), (3000, 1)):
        branches = [keys_of(width, {"const": number}) for number in range(count)]
        assert list(outcomes({"anyOf": branches}, [{"k0": 7}], None)) == [True]


def test_a_grammar_grows_with_the_schema_and_not_with_its_references_written_out():
    levels = {f"L{i}": keys_of(4, {"$ref": f"#/$defs/L{i + 1}"}) for i in range(20)} | {"L20": {"type": "integer"}}
    for name in DIALECTS:
        grammar = Constrained(with_forced_call({"$ref": "#/$defs/L0", "$defs": levels}), name).rules.grammar
        assert 1000 < len(grammar.lark) < 10_000


def test_a_schema_too_large_for_a_grammar_is_left_to_the_check(monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR", limits.Limit(3000, "bytes of grammar"))
    for name in (None, "minimax_m3", "glm"):
        passed, error = outcomes(keys_of(200, {"type": "integer"}) | {"type": "object"}, [{"k1": 1}, {"k1": "x"}], name)
        assert passed is True and "breaks type at #/v/k1" in error
