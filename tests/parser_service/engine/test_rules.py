"""Rules and repairs that the cases and the random replies do not reach. Each is run whole and in pieces."""

import json

import pytest

from farspan.parser_service import ContentDelta, StreamParser, ToolCallArguments
from farspan.parser_service.engine.dialects import DIALECTS
from farspan.parser_service.engine.limits import MAX_DEPTH, MAX_HELD_CHARS, MAX_NAME_CHARS
from tests.support.parsing import in_pieces, join_events, parse, spell, strict, tool

POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "tags": {"type": "array"}}}
TOOLS = [tool("f", s="string", t="string", n="integer", u=["string", "null"], p=POINT, list="array"), tool("f_all")]
each_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def run(dialect, text, sizes=(1, 3)):
    text = spell(text)
    whole = parse(dialect, [text], TOOLS)
    for size in sizes:
        assert parse(dialect, in_pieces(text, size), TOOLS) == whole
    return whole


def written(dialect, name="f", **arguments):
    return DIALECTS[dialect].write_calls([(name, arguments)])


def m3(body):
    return "minimax_m3", f'§<tool_call>§<invoke name="f">{body}§</invoke>§</tool_call>'


def gemma(body):
    return "gemma4", f"<|tool_call>call:f{body}<tool_call|>"


def qwen(body):
    return "qwen3_xml", f"<tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>"


def hermes(arguments):
    return "hermes", f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


REPAIRS = [
    (m3("§<p>§7§</x>§</p>"), {"p": {"x": 7}}),
    (m3("§§7§</x>§<tags>§</tags>§</p>§<n>1§</n>"), {"p": {"x": 7, "tags": []}, "n": 1}),
    (m3("§§<item>a§</item>§</list>"), {"list": ["a"]}),
    (m3("§< 3§</s>"), {"s": "< 3"}),
    (m3("§§<n>1§</n>"), {"n": 1}),
    (m3("§<list>"), {"list": []}),
    (m3("§<p>§<tags>\n§</p>§<n>1§</n>"), {"p": {"tags": []}, "n": 1}),
    (m3("§<s>a§<n>1§</n>"), {"s": "a", "n": 1}),
    (m3("§<s>a§</typo>§<n>§</n>"), {"s": "a", "n": None}),
    (m3("§<tool_call>a§</tool_call>§<invoke>b§</invoke>"), {"tool_call": "a", "invoke": "b"}),
    (m3("§<z>§<item>a§</item>§<b>c§</b>§</z>"), {"z": {"item": "a", "b": "c"}}),
    (m3("§<list>[1, 2]§</list>"), {"list": [1, 2]}),
    (m3("§ <s>a§</s>§ <n>1§ </n>§\n<p>§ <x>2§ </x>§ </p>"), {"s": "a", "n": 1, "p": {"x": 2}}),
    (("minimax_m3", '§ <tool_call>\n§ <invoke name="f">§ <s> § </s>§ </invoke>\n§ </tool_call>'), {"s": " "}),
    (m3("§ a§</s>§ §</t>§ < 3§</u>"), {"s": " a", "t": " ", "u": " < 3"}),
    (m3("§<s>a§ b §< c§</s>"), {"s": "a b < c"}),
    (m3("§<p>a point§<x>1§</x>, §<n>2§</n>§</p>§<n>3§</n>"), {"p": {"x": 1, "n": "2"}, "n": 3}),
    (m3("§<list>two:§<item>a§</item>§<item>b§</item>§</list>"), {"list": ["a", "b"]}),
    (m3("§<s>a §<t>§<i>b§</i> c§</t> d§</s>§<n>1§</n>"), {"s": "a <t><i>b</i> c</t> d", "n": 1}),
    (m3("§<z>a§<n>1§</n>§</z>"), {"z": "a<n>1</n>"}),
    (m3("§<s>a§<br>b§</s>§<n>1§</n>"), {"s": "a<br>b</br>", "n": 1}),
    (m3("§a§<n>1§</n>§</s>"), {"s": "a<n>1</n>"}),
    (m3("§<list>§<item>a§<item>b§<item>c§</item>§</list>§<n>1§</n>"), {"list": ["a", "b", "c"], "n": 1}),
    (m3("§<p>§<x>1§<tags>§</tags>§</p>§<n>1§</n>"), {"p": {"x": 1, "tags": []}, "n": 1}),
    (gemma("{s:a, b and c¶,n:1}"), {"s": "a, b and c", "n": 1}),
    (gemma("{s:Dear all,¶}"), {"s": "Dear all,"}),
    (gemma("{s:if x:¶}"), {"s": "if x:"}),
    (gemma('{s:{"a": 1}¶}'), {"s": '{"a": 1}'}),
    (gemma("{s:¶¶t:¶b¶n:2}"), {"s": "", "t": "b", "n": 2}),
    (gemma("{s:ls,t:¶b¶}"), {"s": "ls", "t": "b"}),
    (gemma("{s:7,t:null,list:[1,¶b¶]}"), {"s": 7, "t": None, "list": [1, "b"]}),
    (gemma("{s:null,¶t¶:¶b¶}"), {"s": None, "t": "b"}),
    (gemma("{s:[¶a¶]}"), {"s": ["a"]}),
    (gemma(r"""{'s':'it\'s "\u00e9"\n',}"""), {"s": 'it\'s "é"\n'}),
    (gemma(""), {}),
    (("gemma4", "<|tool_call>call:f{s:7}"), {"s": 7}),
    (qwen("<parameter=s>\n<parameter=n>\n1"), {"s": "", "n": 1}),
    (qwen("<parameter=s>\na\n</function>\nb <parameter=n>\n</parameter>"), {"s": "a\n</function>\nb <parameter=n>"}),
    (qwen("<parameter=s>\n</parameter>\n</parameter>"), {"s": "</parameter>"}),
    (qwen("<parameter=list>\n[NaN]\n</parameter><parameter=n>1.5</parameter>"), {"list": "[NaN]", "n": "1.5"}),
    (("glm", "<tool_call>f_allmy key</arg_key>1</arg_value></tool_call>"), {"my key": "1"}),
    (("glm", "<tool_call>f\nn</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"), {"n": 1}),
    (hermes(r'{"s": "\d\u12 \ud83c\udf0a", "list": [1,],}'), {"s": "\\d\\u12 🌊", "list": [1]}),
    (hermes(r'"{\"s\": \"\ud83c\udf0a\\n\n\"}"'), {"s": "🌊\n\n"}),
    (hermes('""'), {}),
    (hermes("null"), {}),
]


@pytest.mark.parametrize(("output", "arguments"), REPAIRS)
def test_repair(output, arguments):
    parsed = run(*output)
    assert (strict([call[1] for call in parsed.calls]), parsed.content) == (strict([arguments]), "")


@pytest.mark.parametrize(
    ("body", "value"),
    [("§<item>1§</item>§<item>2§</item>", [1, 2]), ("§<item>1§</item>§<b>2§</b>", {"item": 1, "b": "2"})],
)
def test_children_choose_between_an_array_and_an_object_with_an_item_key(body, value):
    tools = [tool("f", a={"type": ["array", "object"], "properties": {"item": {"type": "integer"}}})]
    dialect, text = m3(f"§<a>{body}§</a>")
    assert parse(dialect, spell(text), tools).calls == [("f", {"a": value})]


INTEGERS = {"07": "7", "-007": "-7", "+3": "3", "12.0": "12", "5.": "5", "1e3": "1000", "1.50E+1": "15", "120e-1": "12"}
INTEGERS |= {" 00 ": "0", "-0.0": "0", "0" + "9" * 5000 + ".0": "9" * 5000, "1e" + "0" * 5000 + "1": "10"}
NOT_INTEGERS = ["1.5", ".5", "1e-1", "10e-5", "1e309", "1e" + "9" * 5000, ".", "+", "e3", "1 2", "--1", "1_0"]
NUMBERS = {"07": "7", "+3": "3", ".5": "0.5", "-.5": "-0.5", "5.": "5", "12.0": "12.0", "01.50E+2": "1.50e+2"}


@pytest.mark.parametrize("dialect", ["minimax_m3", "minimax_m2", "glm", "qwen3_xml", "mimo"])
def test_a_number_that_is_not_json_is_rewritten_unless_a_string_is_allowed(dialect):
    def typed(raw, kind):
        [(_, text, _)] = parse(dialect, in_pieces(written(dialect, a=raw), 3), [tool("f", a=kind)]).raw_calls
        return text.removeprefix('{"a": ').removesuffix("}")

    assert {raw: typed(raw, "integer") for raw in INTEGERS} == INTEGERS
    assert {raw: typed(raw, ["number", "null"]) for raw in NUMBERS} == NUMBERS
    assert [json.loads(typed(raw, "integer")) for raw in NOT_INTEGERS] == NOT_INTEGERS
    assert [typed(raw, ["integer", "string"]) for raw in ("07", "12.0", "7")] == ['"07"', '"12.0"', "7"]
    assert typed("07", "boolean") == '"07"'


MALFORMED = [
    ("minimax_m3", '§<tool_call>§<invoke name="f">§<s>a'),
    m3("§<p>a point§<x>1§</x>"),
    ("minimax_m2", '<minimax:tool_call><invoke name="f"><parameter name="s\n</invoke></minimax:tool_call>'),
    ("qwen3_xml", "<tool_call>\n<function=f>\n</tool_call>"),
    ("glm", "<tool_call>f<arg_key>s</tool_call>"),
    ("glm", "<tool_call>gs</arg_key><arg_value>a</arg_value></tool_call>"),
    gemma("{n:1"),
    gemma("{n}"),
    gemma("{list:[1}"),
    hermes('{"n": 1'),
    hermes('{"n": 01}'),
    hermes('{"s": "say "hi" now"}'),
    hermes("[1]"),
    hermes('"{"'),
    ("granite", '<|tool_call|>[{"name": "f", "arguments": {"n": oops, "s": "\\"}]"}}]'),
    ("granite", '<|tool_call|>[{"name": "f", "arguments": {"n": 1}]'),
]


@pytest.mark.parametrize(("dialect", "text"), MALFORMED)
def test_a_malformed_call_ends_incomplete_and_spares_the_next(dialect, text):
    parsed = run(dialect, text + written(dialect, n=2) + "Done.")
    assert [complete for _, _, complete in parsed.raw_calls] == [False, True]
    assert (parsed.calls, parsed.content) == ([("f", {"n": 2})], "Done.")


@pytest.mark.parametrize("broken", ['{"name": "f", "arguments": {"n": [1 2]}}', '{"name": "f", "arguments": {}', "{}"])
def test_a_malformed_element_spares_the_rest_of_its_list(broken):
    parsed = run("granite", f'<|tool_call|>[{{"name": "g"}}, {broken}, {{"name": "h"}}] [1]')
    assert (parsed.calls, parsed.content) == ([("g", {}), ("h", {})], " [1]")


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", "Put it within <tool_call></tool_call> tags, as <tool_call>{...}"),
        ("granite", "See <tool_call> [1] and <|tool_call|>."),
        ("glm", "Write `<tool_call>`."),
        ("glm", "The <tool_call> tag"),
        ("glm", "Then <tool_call>f is the start of it"),
        ("gemma4", "<|tool_call>: that is the opener"),
        ("qwen3_xml", "Write <function=f> and then <function= x\n"),
        ("mimo", "<function=f></function>"),
        ("hermes", "No <think> here"),
        ("granite", "<think>a</think>"),
        ("hermes", " \n<thi"),
    ],
)
def test_markup_in_prose_is_content(dialect, text):
    parsed = run(dialect, text)
    assert (parsed.reasoning, parsed.content, parsed.raw_calls) == ("", text, [])


def test_text_between_the_calls_of_one_block_is_content():
    text = '<minimax:tool_call><invoke name="f"></invoke> and <invoke name="g"></invoke>\n</minimax:tool_call>.'
    parsed = run("minimax_m2", text)
    assert (parsed.calls, parsed.content) == ([("f", {}), ("g", {})], " and .")


@each_dialect
@pytest.mark.parametrize(
    ("layout", "content"),
    [
        ("\n\n@", ""),
        (" @\n@\n", ""),
        ("\n@Done.", "Done."),
        ("\n\nSure. @\n@", "\n\nSure. "),
        ("Sure.@\n@ Done.\n", "Sure.\n Done.\n"),
        (" \n", " \n"),
    ],
)
def test_whitespace_that_only_lays_out_calls_is_not_content(dialect, layout, content):
    grammar = DIALECTS[dialect]
    for thought in ("", grammar.think_opener + grammar.think_closer):
        parsed = run(dialect, thought + layout.replace("@", written(dialect, n=1)))
        assert (parsed.content, len(parsed.calls)) == (content, layout.count("@"))


@each_dialect
def test_a_cut_after_the_opener_leaks_nothing(dialect):
    text = written(dialect, s="a", n=1)
    for cut in range(len(DIALECTS[dialect].block_openers[0]), len(text)):
        assert parse(dialect, ["Hi", text[:cut]], TOOLS).content == "Hi"


@each_dialect
@pytest.mark.parametrize("key", ["s", "u", "n", "undeclared"])
def test_a_string_streams_as_it_arrives(dialect, key):
    prose = "no punctuation in this value at all"
    text = written(dialect, **{key: prose})
    events = StreamParser(dialect, TOOLS).feed(text[: text.index(prose) + len(prose)])
    assert "".join(event.text for event in events[1:]) == f'{{"{key}": "{prose}'


def test_nested_elements_stream_as_they_arrive():
    text = spell('§<tool_call>§<invoke name="f">§<p>§<x>1§</x>§<tags>§<item>a§</item>§<item>b')
    assert StreamParser("minimax_m3", TOOLS).feed(text)[1:] == [ToolCallArguments(0, '{"p": {"x": 1, "tags": ["a", "b')]


def test_only_what_may_be_markup_is_held_back():
    parser = StreamParser("hermes")
    assert parser.feed("a <b <tool") == [ContentDelta("a <b ")]
    assert parser.feed("s") == [ContentDelta("<tools")]


def test_in_reasoning_follows_the_text():
    parser, states = StreamParser("hermes"), []
    for chunk in ["<think>", "a", "</think>", "b", "<think>"]:
        parser.feed(chunk)
        states.append(parser.in_reasoning)
    assert states == [True, True, False, False, False]


@each_dialect
def test_without_calls_their_markup_is_text(dialect):
    grammar, call = DIALECTS[dialect], written(dialect, n=1)
    thought = call if grammar.think_opener else ""
    parser = StreamParser(dialect, TOOLS, calls=False)
    parsed = join_events(parser.feed(grammar.think_opener + thought + grammar.think_closer + call) + parser.finish())
    assert (parsed.reasoning, parsed.content, parsed.raw_calls) == (thought, call, [])


@pytest.mark.parametrize("calls", [True, False])
def test_a_think_opener_is_text_if_the_prompt_ended_in_the_answer(calls):
    parser = StreamParser("hermes", calls=calls, starts_in_content=True)
    parsed = join_events(parser.feed(" <think> is the tag") + parser.finish())
    assert (parsed.reasoning, parsed.content) == ("", " <think> is the tag")


def test_a_finished_parser_takes_no_more_text():
    parser = StreamParser("hermes")
    parser.feed("<")
    assert (parser.finish(), parser.finish()) == ([ContentDelta("<")], [])
    with pytest.raises(ValueError, match="after finish"):
        parser.feed("a")


@each_dialect
def test_an_integer_keeps_every_digit(dialect):
    digits = "9" * 10_000
    [(_, text, complete)] = run(dialect, written(dialect, n=123).replace("123", digits), [64]).raw_calls
    assert (text, complete) == (f'{{"n": {digits}}}', True)


@each_dialect
@pytest.mark.parametrize("depth", [MAX_DEPTH, MAX_DEPTH + 1])
def test_nesting_is_limited(dialect, depth):
    value = json.loads("[" * (depth - 1) + '"a"' + "]" * (depth - 1))
    parsed = run(dialect, written(dialect, list=value) + written(dialect, n=2), [7])
    if depth <= MAX_DEPTH:
        first = [("f", {"list": value})]
    else:
        first = (
            [("f", {"list": json.dumps(value)})]
            if dialect in ("minimax_m2", "glm", "qwen3_xml", "mimo", "hy_v3")
            else []
        )
    assert (parsed.calls, parsed.content) == ([*first, ("f", {"n": 2})], "")


@each_dialect
def test_names_are_limited(dialect):
    name = "x" * MAX_NAME_CHARS
    parsed = run(dialect, written(dialect, name[2:]) + written(dialect, name + "x") + written(dialect), [7])
    assert parsed.calls == [(name[2:], {}), ("f", {})]


@pytest.mark.parametrize("excess", [0, 1])
def test_held_text_is_limited(excess):
    size, pieces = MAX_HELD_CHARS + excess, [2**20 - 1]
    parsed = run("hermes", "<tool_call>" + " " * size + '{"name": "f"}', pieces)
    assert (len(parsed.calls), parsed.content.startswith("<tool_call> ")) == (1 - excess, excess)

    assert len(run("granite", " " * size + written("granite"), pieces).content) == size * excess

    [(_, text, _)] = run("mimo", written("mimo", n="1" * size), pieces).raw_calls
    assert text.startswith('{"n": "1' if excess else '{"n": 1')

    early = f'<tool_call>{{"arguments": {{"s": "{"a" * (size - 9)}"}}, "name": "f"}}</tool_call>'
    assert [complete for _, _, complete in run("hermes", early, pieces).raw_calls] == [not excess]

    unnamed = run(*m3(f"§{'a' * (size - 2)}§</s>"), pieces)
    assert [complete for _, _, complete in unnamed.raw_calls] == [not excess]


@each_dialect
def test_a_string_is_not_limited(dialect):
    value = "a" * (MAX_HELD_CHARS + 1)
    assert parse(dialect, [written(dialect, u=value)], TOOLS).calls == [("f", {"u": value})]
