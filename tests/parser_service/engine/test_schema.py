import pytest

from farspan.common.limits import SCHEMA_CHAIN
from farspan.parser_service import StreamParser
from farspan.parser_service.engine.schema import Toolbox
from tests.support.parsing import tool


def tools(schema, **definitions):
    return [{"type": "function", "function": {"name": "f", "parameters": {**schema, "$defs": definitions}}}]


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def chain(length, link):
    return {**{f"d{i}": link(ref(f"d{i + 1}")) for i in range(length)}, f"d{length}": {"type": "integer"}}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([tool("f", a="int")], "#/properties/a/type is 'int'"),
        ([tool("f", a=[["string"]])], "#/properties/a/type"),
        (tools({"properties": []}), "#/properties must be an object"),
        (tools({"properties": {"a": "string"}}), "#/properties/a must be a schema"),
        (tools({"items": {"enum": "ab"}}), "#/items/enum must be a list"),
        (tools({"anyOf": {}}), "#/anyOf must be a list"),
        (tools(ref("missing")), "'#/.defs/missing' at # points at nothing"),
        (tools({"$ref": "other.json#/a"}), "must be local"),
        (tools({"$ref": 3}), "must be local"),
        (tools({"$ref": "#"}), "cycle"),
        (tools({}, a=ref("b"), b={"allOf": [ref("a")]}), "cycle"),
        (tools(ref("d0"), **chain(25, lambda to: {"anyOf": [to, dict(to)]})), "limit of 10,000 .refs and .* branches"),
        (tools(ref("d0"), **chain(5000, dict)), "limit of 64 nested .refs"),
        ([{"function": {"name": "f", "parameters": "{}"}}], "# must be a schema, not str"),
    ],
)
def test_a_bad_schema_is_refused_by_name(bad, cause):
    with pytest.raises(ValueError, match=f"tool 'f' has a bad schema: .*{cause}"):
        StreamParser("hermes", bad)


@pytest.mark.parametrize("bad", ["f", {"name": "f"}, ["f"], [{"function": {}}], [{"function": None}], [{"name": 1}]])
def test_a_bad_list_of_tools_is_refused(bad):
    with pytest.raises(ValueError, match=r"^tools"):
        StreamParser("hermes", bad)


def test_a_recursive_schema_gives_the_same_shapes_at_any_depth():
    node = {"properties": {"n": {"type": "integer"}, "next": {"anyOf": [{"type": "null"}, ref("node")]}}}
    shape = Toolbox(tools(ref("node"), node=node)).shape("f").member("next")
    assert shape.member("next") is shape
    assert (shape.types, shape.member("n").types) == ({"null"}, {"integer"})


def test_references_may_be_escaped_chained_or_under_definitions():
    properties = {"a": {"$ref": "#/definitions/x~1y%20z/anyOf/1"}, "b": ref("d0"), "c": True}
    schema = {"properties": properties, "definitions": {"x/y z": {"anyOf": [{}, {"type": "boolean"}]}}}
    shape = Toolbox(tools(schema, **chain(SCHEMA_CHAIN.maximum - 1, dict))).shape("f")
    assert [shape.member(key).types for key in "abc"] == [{"boolean"}, {"integer"}, set()]


def test_a_schema_that_is_deep_or_fans_out_through_properties_is_accepted():
    deep = {"type": "integer"}
    for _ in range(3000):
        deep = {"type": "array", "items": deep}
    wide = chain(100, lambda to: {"type": "object", "properties": {"a": to, "b": dict(to)}})
    shape = Toolbox(tools({"properties": {"deep": deep, "wide": ref("d0")}}, **wide)).shape("f")
    assert (shape.member("deep").items.types, shape.member("wide").member("b").types) == ({"array"}, {"object"})
