"""The grammars against the parser: what a grammar allows must parse to what the request demanded."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.common import limits
from farspan.model_worker.sampling.grammars.compiler import Compiler
from farspan.model_worker.sampling.grammars.errors import GrammarError
from farspan.parser_service import ContentDelta, StreamParser, ToolCallArguments, ToolCallEnd, ToolCallStart
from farspan.parser_service.engine.dialects import DIALECTS
from farspan.protos.v1.preprocessor_pb2 import PrepareRequest
from farspan.rpc.errors import RequestError
from farspan.services.preprocessor.grammars.reply import Calling, Function, Reasoning, chat_reply, json_reply
from farspan.services.preprocessor.output_rules import text_rules

ENDERS = ["</parameter>", "\n</parameter>", "]<]minimax[>[</", "</arg_value>", '<|"|>', '"', "}", "]", ">", ","]
ENDERS += ["</think>", "</mm:think>", "<channel|>"]
TOKENS = [bytes([byte]) for byte in range(256)] + [ender.encode() for ender in ENDERS] + [b"<end>"]
STOP = len(TOKENS) - 1
WEIGHTS = np.array([byte == 10 or 32 <= byte < 127 for byte in range(256)] + [12] * (len(ENDERS) + 1), float)

POINT = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 1, "maximum": 9}}, "required": ["x"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "note": {"type": "string"},
        "on": {"type": ["boolean", "null"]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "minItems": 1, "maxItems": 2},
        "unit": {"enum": ["c", "f"]},
    },
    "required": ["code", "name", "points", "unit"],
    "$defs": {"Point": POINT},
}
GOOD = {"code": "NO", "name": "Oslo", "note": "a <b>\n", "on": True, "points": [{"x": 1}, {"x": 2}], "unit": "c"}
FUNCTIONS = [Function("get", SCHEMA, True, "tools[0]"), Function("now", {"properties": {}}, False, "tools[1]")]

every_dialect = pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)


def compiled(reply):
    return Compiler(Vocabulary(TOKENS, frozenset({STOP})), len(TOKENS), ()).compile(json.dumps(reply))


def allowed(matcher):
    bits = np.zeros(-(-len(TOKENS) // 32), "<i4")
    matcher.fill(bits)
    return np.unpackbits(bits.view(np.uint8), bitorder="little")[: len(TOKENS)]


def allows(grammar, text):
    matcher = grammar.start([STOP])
    return all(map(matcher.accept, text.encode())) and bool(allowed(matcher)[STOP])


def wander(grammar, rng):
    """The output of a model that knows nothing."""
    matcher, output = grammar.start([STOP]), b""
    while (token := rng.choices(range(len(TOKENS)), allowed(matcher) * WEIGHTS)[0]) != STOP:
        assert matcher.accept(token)
        output += TOKENS[token]
    return output.decode()


def parse(dialect, text, starts_in_reasoning):
    tools = [{"name": function.name, "parameters": function.parameters} for function in FUNCTIONS]
    parser, content, calls = StreamParser(dialect.name, tools, starts_in_reasoning), "", []
    for event in parser.feed(text) + parser.finish():
        if isinstance(event, ContentDelta):
            content += event.text
        elif isinstance(event, ToolCallStart):
            calls.append([event.name, ""])
        elif isinstance(event, ToolCallArguments):
            calls[-1][1] += event.text
        elif isinstance(event, ToolCallEnd):
            assert event.complete, text
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def fits(value):
    return (
        value.keys() <= GOOD.keys()
        and re.fullmatch("[A-Z]{2}", value["code"])
        and 2 <= len(value["name"]) <= 5
        and isinstance(value.get("note", ""), str)
        and isinstance(value.get("on"), bool | None)
        and len(value["points"]) in (1, 2)
        and all(point["x"] in range(1, 10) for point in value["points"])
        and value["unit"] in ("c", "f")
    )


@every_dialect
@pytest.mark.parametrize("single", [False, True])
@pytest.mark.slow
def test_whatever_a_required_call_allows_parses_and_fits_the_schema(dialect, single):
    thinks = bool(dialect.think_closer) and single
    reasoning = Reasoning.OPEN if thinks else Reasoning.NONE
    grammar, rng = compiled(chat_reply(dialect, reasoning, Calling.REQUIRED, FUNCTIONS, single, None)), random.Random(1)
    seen = []
    for _ in range(30):
        text = wander(grammar, rng)
        content, calls = parse(dialect, text, thinks)
        assert not content.strip() and (len(calls) == 1 if single else calls), text
        assert all(fits(value) if name == "get" else (name, value) == ("now", {}) for name, value in calls), text
        seen += [name for name, _ in calls]
    assert set(seen) == {"get", "now"}


@every_dialect
def test_each_rule_allows_the_dialects_own_calls_and_no_others(dialect):
    def grammar(calling, single=False, content=None):
        return compiled(chat_reply(dialect, Reasoning.NONE, calling, FUNCTIONS, single, content))

    one, two = dialect.write_calls([("get", GOOD)]), dialect.write_calls([("get", GOOD), ("now", {})])
    bad, loose = dialect.write_calls([("get", GOOD | {"unit": "k"})]), dialect.write_calls([("now", {"a": [1]})])
    texts = [one, two, bad, loose, "Hello.", "Sure. " + one, "7"]
    expected = [
        (grammar(Calling.REQUIRED), [one, two]),
        (grammar(Calling.REQUIRED, single=True), [one]),
        (grammar(Calling.OPTIONAL), [one, two, loose, "Hello.", "Sure. " + one, "7"]),
        (grammar(Calling.OPTIONAL, single=True), [one, loose, "Hello.", "Sure. " + one, "7"]),
        (grammar(Calling.OPTIONAL, content=json_reply({"type": "integer"})), [one, two, loose, "7"]),
        (grammar(Calling.FORBIDDEN), ["Hello.", "7"]),
    ]
    for rule, accepted in expected:
        assert [text for text in texts if allows(rule, text)] == accepted


@pytest.mark.parametrize("name", ["minimax_m3", "gemma4", "hermes"])
def test_json_is_demanded_only_once_reasoning_has_ended(name):
    dialect, content = DIALECTS[name], json_reply({"type": "object"})
    answer, thought = '{"any": [1, {}]}', "no JSON {here" + dialect.think_closer
    texts = [answer, thought + answer, dialect.think_opener + thought + "\n\n" + answer, thought + "prose", "thinking"]

    def accepted(reasoning):
        grammar = compiled(chat_reply(dialect, reasoning, Calling.FORBIDDEN, [], False, content))
        return [index for index, text in enumerate(texts) if allows(grammar, text)]

    assert [accepted(mode) for mode in (Reasoning.NONE, Reasoning.OPEN, Reasoning.OPTIONAL)] == [[0], [1, 2], [0, 2]]


@every_dialect
def test_recursive_and_open_schemas_can_be_enforced(dialect):
    tree = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}}
    properties = {"extra": {"type": "object"}, "tree": {"$ref": "#/$defs/Tree"}}
    function = Function("f", {"properties": properties, "$defs": {"Tree": tree}}, True, "tools[0]")
    grammar = compiled(chat_reply(dialect, Reasoning.NONE, Calling.REQUIRED, [function], False, None))
    good = {"extra": {"a": {"b": "c"}}, "tree": {"kids": [{"kids": [{"kids": [{"kids": []}]}]}]}}
    assert allows(grammar, dialect.write_calls([("f", good)]))
    assert not allows(grammar, dialect.write_calls([("f", {"tree": {"kids": [{"kids": [{"other": 1}]}]}})]))


@pytest.mark.parametrize("lengths", [{"minLength": 2}, {"minLength": 2, "maxLength": 4}, {"maxLength": 500}])
def test_a_string_with_a_length_is_still_valid_json(lengths):
    grammar = compiled(json_reply({"type": "string", **lengths}))
    assert allows(grammar, '"åb"') and not allows(grammar, '"a\tb"') and not allows(grammar, '"a"b"')
    assert allows(grammar, json.dumps('ab"\n\\')) == ("maxLength" not in lengths)
    assert allows(grammar, '"a"') == ("minLength" not in lengths)


def test_what_xgrammar_would_pass_over_with_a_warning_is_enforced(capfd):
    either = compiled(json_reply({"pattern": "^a$|(?:^b$)|^[$^]$"}))
    assert [text for text in ("a", "b", "$", "ab") if allows(either, f'"{text}"')] == ["a", "b", "$"]
    short = compiled(json_reply({"type": "string", "format": "email", "maxLength": 5}))
    assert allows(short, '"a@b.c"') and not allows(short, '"a@b.cd"') and not capfd.readouterr().err


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "text"}}}, "unknown type 'text' at #/properties/a"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"allOf": [{"type": "string"}, {"minLength": 1}]}, "allOf"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength above"),
        ({"type": "array", "minItems": 10**9}, "limit of 1,000,000 .* at #/minItems"),
        ({"enum": []}, "bad enum"),
        ({"properties": []}, "bad properties"),
        (nested(40), "limit of 32 levels"),
        ({"type": "string", "pattern": "("}, "parenthesis"),
        ({"pattern": "a^b"}, "in the middle of an alternative"),
        ({"$ref": "#"}, "Circular"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises((RequestError, GrammarError), match=f"^response_format .*{cause}"):
        compiled(json_reply(schema))


@pytest.mark.parametrize(("target", "cause"), [("#/nowhere", "points at nothing"), ("other.json", "must be local")])
def test_a_reference_outside_the_schema_is_refused_by_name(target, cause):
    with pytest.raises(RequestError, match=f"^response_format .*{cause}"):
        text_rules(PrepareRequest(response_format={"json_schema": json.dumps({"items": {"$ref": target}})}))


def test_the_longest_chain_of_references_that_is_allowed_fits_on_the_stack():
    count = limits.DEFINITIONS_DEPTH.maximum // 2 - 1
    links = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(count)} | {str(count): {}}
    with ThreadPoolExecutor(1) as thread:  # as in the worker
        grammar = thread.submit(compiled, json_reply({"$ref": "#/$defs/0", "$defs": links})).result()
    assert allows(grammar, '{"a": {"a": {}}}')


def wrapped(wrap, times=15):
    return wrap(wrapped(wrap, times - 1)) if times else POINT


def keys_of(count, schema):
    return {"properties": {f"k{number}": schema for number in range(count)}}


LEVELS = {f"L{i}": keys_of(4, {"$ref": f"#/$defs/L{i + 1}"}) for i in range(20)} | {"L20": POINT}
MULTIPLYING = {
    "references": {"$ref": "#/$defs/L0", "$defs": LEVELS},
    "a shared enum": keys_of(1000, {"$ref": "#/$defs/E"}) | {"$defs": {"E": {"enum": ["x" * 100] * 1000}}},
    "types": {"properties": {"a": wrapped(lambda inner: {"type": ["object"] * 9, "properties": {"a": inner}})}},
    "required keys": wrapped(lambda inner: {"required": list("abcdefghi"), "additionalProperties": inner}),
}


@pytest.mark.parametrize("name", MULTIPLYING)
def test_a_small_schema_that_stands_for_a_vast_grammar_is_refused(name, monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR", limits.Limit(400_000, "bytes of grammar"))
    function = Function("f", MULTIPLYING[name], True, "tools[0]")
    with pytest.raises(RequestError, match=r"tools\[0\] is over the limit of 400,000 bytes of grammar"):
        chat_reply(DIALECTS["minimax_m3"], Reasoning.NONE, Calling.REQUIRED, [function], False, None)


def test_a_json_value_among_tags_carries_only_the_definitions_that_it_reaches():
    def size(count):
        lists = {f"k{number}": {"items": {"$ref": f"#/$defs/P{number}"}} for number in range(count)}
        schema = {"properties": lists, "$defs": {f"P{number}": dict(POINT) for number in range(count)}}
        function = Function("f", schema, True, "tools[0]")
        return len(json.dumps(chat_reply(DIALECTS["glm"], Reasoning.NONE, Calling.REQUIRED, [function], False, None)))

    assert size(100) < 11 * size(10)


@pytest.mark.parametrize(
    ("fits", "past"),
    [
        ("^a{8192}$", "^a{8193}$"),
        ("(ab){1,4096}", "(ab){4097,}"),
        (r"[{(\]]{8191}\(", r"[{(\]]{8192}\("),
        ("(.{1,8}){1,16}", "((.{1,3})+x){1,43}"),
        ("(a{200}b)?c{200}", "a{200}{2}"),
        ("(" * 32 + ")" * 32, "(" * 33 + ")" * 33),
        ("a{0}", "a{" + "9" * 5000 + "}"),
    ],
    ids=range(7),
)
def test_patterns_are_measured_with_their_counts_written_out(fits, past):
    assert json_reply({"pattern": fits})["json_schema"]["pattern"] == fits
    with pytest.raises(RequestError, match=r"over the limit of .* at #/pattern"):
        json_reply({"pattern": past})
