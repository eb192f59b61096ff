"""The shape of a whole reply: reasoning, calls and content, through the grammar and the parser."""

import json

import pytest

from benchmarks.harness.constrained import STOP, TOKENS, Constrained, allowed, with_forced_call, with_schema
from farspan.model_worker.sampling.grammars.errors import GrammarError
from farspan.parser_service.engine.dialects import DIALECTS, get_dialect
from farspan.rpc.errors import RequestError
from farspan.services.preprocessor.grammars.reply import Reasoning

SCHEMA = {"properties": {"name": {"type": "string"}, "unit": {"enum": ["c", "f"]}}, "required": ["unit"]}
GOOD = {"name": "a <b>\n", "unit": "c"}
TOOLS = [{"function": {"name": "get", "parameters": SCHEMA, "strict": True}}, {"function": {"name": "get_time"}}]

EDITS = r"""
start: "*** Begin" LF change+ "*** End" LF?  // a patch, in the style of coding agents
change: "*** File: " name LF line+ -> file
    | "*** Delete: " name LF
name: /(.+)/
line: ("+" | "-" | " ") /(.*)/ LF | ("@@" | "@@ " /(.+)/) LF
%import common.LF
"""
PATCH = '*** Begin\n*** File: a b.py\n@@\n+\tprint("é\\n", x[0] < 2) # </b> ]\n+\n-"\n*** Delete: c\n*** End\n'
SUMS = 'start: sum\n?sum: sum "+" atom | atom\natom: INT | "(" sum ")" | "\\"x\\""\n%import common.INT\n%ignore " "'
LISTS = 'start: "(" (start | /[^()]+/)* ")"'

every_dialect = pytest.mark.parametrize("name", DIALECTS)


def custom(syntax, definition):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"tools": [{"type": "custom", "custom": {"name": "f", "format": form}}, TOOLS[1]]}


def input_after(request, name, text):
    """The input as the client gets it, "denied" if the grammar stops it, or "failed" if the check does."""
    output = "Sure. " + DIALECTS[name].write_calls([("f", {"input": text})])
    if not request.allows(output):
        return "denied"
    parsed = request.parse(output)
    return "failed" if parsed.error else json.loads(parsed.choice.tool_calls[0].arguments_json)["input"]


@every_dialect
def test_each_rule_allows_the_dialects_own_calls_and_no_others(name):
    write = DIALECTS[name].write_calls
    one, two = write([("get", GOOD)]), write([("get", GOOD), ("get_time", {})])
    bad, loose = write([("get", GOOD | {"unit": "k"})]), write([("get_time", {"a": [1, {"b c": "d"}]})])
    texts = [one, two, bad, loose, write([("other", {})]), "Hello <.", "Sure. " + one, "7"]
    for options, accepted in [
        ({"tool_choice": "required"}, [one, two]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [one]),
        ({}, [one, two, loose, "Hello <.", "Sure. " + one, "7"]),
        ({"parallel_tool_calls": False}, [one, loose, "Hello <.", "Sure. " + one, "7"]),
        (with_schema({"type": "integer"}), [one, two, loose, "7"]),
        ({"guided_regex": r"[\s\S]*\."}, [one, two, loose, "Hello <."]),
        ({"tool_choice": "none"}, ["Hello <.", "7"]),
    ]:
        request = Constrained({"tools": TOOLS, **options}, name)
        assert [text for text in texts if request.allows(text)] == accepted, options


@pytest.mark.parametrize("name", ["minimax_m3", "gemma4", "mistral"])
@pytest.mark.parametrize(
    ("form", "answer"),
    [
        (with_schema({"type": "object"}), '{"any": [1, {}]}'),
        ({"structured_outputs": {"regex": r"[^!]*\d"}}, "<a> 1"),
        ({"structured_outputs": {"choice": ["yes", "yes!"]}}, "yes"),
        ({"structured_outputs": {"grammar": SUMS}}, "(1 + 2)+3"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]+'}}, "a12"),
    ],
)
def test_the_form_is_demanded_only_once_reasoning_has_ended(name, form, answer):
    dialect = DIALECTS[name]
    thought = "no form {here!" + dialect.think_closer
    texts = [answer, thought + answer, dialect.think_opener + thought + answer, thought + "prose", "thinking"]
    for reasoning, accepted in ((Reasoning.NONE, [0]), (Reasoning.OPEN, [1, 2]), (Reasoning.OPTIONAL, [0, 2])):
        request = Constrained(form, name, reasoning)
        assert [index for index, text in enumerate(texts) if request.allows(text)] == accepted
        parsed = request.parse(texts[accepted[-1]])
        assert (parsed.choice.content, parsed.error) == (answer, "")


@every_dialect
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_markup_inside_structured_content_is_text(name, tools):
    dialect = DIALECTS[name]
    answer = json.dumps({"a": dialect.think_closer + dialect.write_calls([("get_time", {})])})
    request = Constrained(with_schema({"required": ["a"]}) | {"tools": tools}, name, Reasoning.OPEN)
    for output in [f"hm{dialect.think_closer}\n{answer}"] if dialect.think_closer else [answer]:
        parsed = request.parse(output)
        assert (parsed.choice.content.strip(), len(parsed.choice.tool_calls), parsed.error) == (answer, 0, "")
    if tools:
        parsed = request.parse(dialect.think_closer + "\n" + dialect.write_calls([("get", GOOD)]))
        assert (parsed.choice.content, parsed.choice.tool_calls[0].complete, parsed.error) == ("", True, "")


@every_dialect
def test_a_patch_tool_is_held_to_its_grammar_token_by_token(name):
    request = Constrained(custom("lark", EDITS), name)
    assert not request.rules.checks and request.allows("No change is needed.")
    for text in (PATCH, PATCH[:-1]):
        assert input_after(request, name, text) == text
    for text in (PATCH.replace("+\t", "\t"), PATCH[:-3], "diff"):
        assert input_after(request, name, text) == "denied"


@every_dialect
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad", "outcome"),
    [
        ("regex", r'\w+="[^"]*"\n', 'é="a\\b"\n', "a=b\n", "denied"),
        ("regex", r"(?!x)[a-z]+", "ax", "xa", "failed"),
        ("lark", SUMS, '(1 + "x")+3', "(1+2", "denied"),
        ("lark", 'start: W~2 ("a".."c"){1,2} ["end"i]\nW: /\\d/ "\\t"', "1\t2\tabEnD", "1\tab", "denied"),
        ("lark", LISTS, '(a\n("<]"))', "(a))", "failed"),
        ("lark", 'start: %json {"type": "array"}', "[1]", "{}", "failed"),
    ],
)
def test_a_custom_tools_input_never_ends_well_outside_its_format(name, syntax, definition, good, bad, outcome):
    request = Constrained(custom(syntax, definition), name)
    assert (input_after(request, name, good), input_after(request, name, bad)) == (good, outcome)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (custom("lark", "start: missing"), r'tools\[0\].format is a bad grammar: .*unknown name: "missing"'),
        (custom("regex", "a)"), r"tools\[0\].format has a bad pattern \(a parenthesis closes nothing"),
        ({"guided_grammar": "start: /(/"}, "response_format cannot be enforced: .*unclosed group"),
        ({"guided_grammar": "what"}, "response_format is neither Lark"),
        ({"guided_grammar": "start: a\n" * 20_000}, "over the limit of 131,072 characters"),
        ({"guided_choice": []}, "at least one choice"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "cannot be used with response_format"),
    ],
)
def test_a_bad_format_is_refused_by_name(body, message):
    with pytest.raises((RequestError, GrammarError), match=message):
        Constrained(body)


@pytest.mark.parametrize("letter", "rR")
def test_the_longest_chain_of_rules_that_is_allowed_fits_on_the_stack(letter):
    rules = "".join(f'{letter}{i}:"a" {letter}{i + 1}?\n' for i in range(7500))
    assert Constrained({"guided_grammar": f'start:{letter}0\n{rules}{letter}7500:"b"'}).allows("aaa")


def thinker(request, wish, count=60):
    """What a model writes that follows `wish` while it may, and otherwise takes the last allowed token."""
    matcher, output, wish = request.start(), b"", list(wish.encode())
    for _ in range(count):
        mask = allowed(matcher)
        token = wish.pop(0) if wish and mask[wish[0]] else mask.nonzero()[0][-1]
        if token == STOP:
            break
        assert matcher.accept(token)
        output += TOKENS[token]
    return output.decode()


@pytest.mark.parametrize(
    ("reasoning", "budget", "wish", "output"),
    [
        (Reasoning.OPEN, 3, "abcdef", "abc</think>def"),
        (Reasoning.OPEN, 0, "ab", "</think>ab"),
        (Reasoning.OPEN, 3, "abécd", "abé</think>cd"),
        (Reasoning.OPEN, 4, "a</think>bcdefg", "a</think>bcdefg"),
        (Reasoning.OPTIONAL, 2, "\n<think>abcd", "\n<think>ab</think>cd"),
        (Reasoning.OPTIONAL, 2, "a<think>bcde", "a<think>bcde"),
    ],
)
def test_a_thinking_budget_closes_the_reasoning(reasoning, budget, wish, output):
    assert thinker(Constrained({"thinking_token_budget": budget}, "hermes", reasoning), wish) == output


def test_a_thinking_budget_leads_into_the_grammar_and_leaves_a_call_alone():
    request = Constrained({"thinking_token_budget": 2, "guided_choice": ["ok"]}, "hermes", Reasoning.OPEN)
    assert thinker(request, "abcd") == "ab</think>ok"
    request = Constrained(with_forced_call(SCHEMA) | {"thinking_token_budget": 20}, "hermes", Reasoning.OPEN)
    assert request.allows("hm" + DIALECTS["hermes"].write_calls([("f", GOOD)]))
    assert thinker(request, "hm" + (call := DIALECTS["hermes"].write_calls([("f", GOOD)])), 200) == "hm" + call
    assert not Constrained({"thinking_token_budget": 2}, "hermes", Reasoning.NONE).rules.HasField("grammar")


@pytest.mark.parametrize("name", DIALECTS)
def test_a_strict_tools_values_keep_their_types_where_the_schema_names_none(name):
    properties = {"any": {}, "list": {}, "text": {}, "digits": {"pattern": "^[0-9]+$"}, "count": {"minimum": 1}}
    properties["codes"] = {"type": "object", "patternProperties": {"^a": {"type": "string"}}}
    data = {"any": {"port": 5, "on": True}, "list": [1.5, "a"], "text": "a b", "digits": "12", "count": 3}
    data["codes"] = {"a1": "7"}
    request = Constrained(with_forced_call({"type": "object", "properties": properties}), name)
    text = DIALECTS[name].write_calls([("f", data)])
    assert request.allows(text)
    parsed = request.parse(text)
    assert not parsed.error and json.loads(parsed.choice.tool_calls[0].arguments_json) == data


def allowed_of(body, name, reasoning, texts):
    request = Constrained(body, name, reasoning)
    return [text for text in texts if request.allows(text)]


ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
THOUGHT, UNIT = f"{ANALYSIS}hm{NEXT}", '{"unit": "c"}'


def test_harmony_is_held_to_its_headers():
    call = f"{THOUGHT}<|channel|>commentary to=functions.get <|constrain|>json<|message|>{UNIT}"
    early = f" to=functions.get<|channel|>commentary json<|message|>{UNIT}"
    said = f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}{early}"
    prose, number = f"{THOUGHT}{FINAL}Hi", f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>7"
    never = [
        call.replace('"c"', '"k"'),
        early.replace("get", "set"),
        "7",
        THOUGHT + prose,
        THOUGHT,
        prose + NEXT + early,
    ]
    texts = [call, early, said, prose, number, FINAL + "7", *never]
    for options, count in [
        ({"tool_choice": "required"}, [0, 1]),
        ({}, [0, 1, 2, 3, 4, 5]),
        (with_schema({"type": "integer"}), [0, 1, 4, 5]),
        ({"tool_choice": "none"}, [3, 4, 5]),
    ]:
        assert allowed_of({"tools": TOOLS, **options}, "openai", Reasoning.OPTIONAL, texts) == [texts[i] for i in count]
    request = Constrained({"tools": TOOLS, **with_schema({"type": "integer"})}, "openai", Reasoning.OPTIONAL)
    answer, called = request.parse(number), request.parse(early)
    assert (answer.choice.reasoning, answer.choice.content, answer.error) == ("hm", "7", "")
    assert (called.choice.tool_calls[0].arguments_json, called.error) == (UNIT, "")


def test_a_thinking_budget_in_harmony_leaves_no_second_analysis():
    request = Constrained({"thinking_token_budget": 2}, "openai", Reasoning.OPTIONAL)
    assert thinker(request, f"{ANALYSIS}hmm", 200) == THOUGHT + FINAL
    assert request.allows(f"{THOUGHT}{FINAL}Hi") and not request.allows(f"{THOUGHT}{THOUGHT}{FINAL}Hi")


def test_llamas_bare_calls_are_held_to_their_schemas_and_other_json_is_free():
    bare, tight = f'{{"name": "get", "parameters": {UNIT}}}', f'{{"type":"function","name":"get","parameters":{UNIT}}}'
    other = ['{"name": "get", "parameters": "7B"}', '{"name": "Ada"}', "See " + bare.replace('"c"', '"k"')]
    texts = [
        bare,
        tight,
        *other,
        bare.replace('"c"', '"k"'),
        bare.replace("get", "set"),
        bare.replace("parameters", "arguments"),
    ]
    for choice, expected in (("required", [bare, tight]), ("auto", [bare, tight, *other]), ("none", other)):
        assert allowed_of({"tools": TOOLS, "tool_choice": choice}, "llama3_json", Reasoning.NONE, texts) == expected
    parsed = Constrained({"tools": TOOLS, **with_schema({"type": "object"})}, "llama3_json").parse(bare)
    assert (parsed.choice.content, len(parsed.choice.tool_calls)) == (bare, 0)


def test_mistral_may_call_in_any_of_its_forms():
    listed = f'{{"name": "get", "arguments": {UNIT}, "id": "a1b2c3d4e"}}'
    good = [
        f"[TOOL_CALLS] [{listed}]",
        f"[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{UNIT}",
        f"[TOOL_CALLS]get[ARGS]{UNIT}",
    ]
    texts = [*good, *(it.replace('"c"', '"k"') for it in good), f"[TOOL_CALLS][{listed}, {listed}]", good[2] * 2]
    body = {"tools": TOOLS, "tool_choice": {"function": {"name": "get"}}}
    assert allowed_of(body, "mistral", Reasoning.NONE, texts) == good


def test_hy3_is_forced_to_write_its_own_suffix():
    plain, suffixed = (get_dialect(name).write_calls([("get", GOOD)]) for name in ("hy_v3", "hy_v3:x"))
    texts = ["hm</think:x>" + suffixed, "hm</think:x>" + plain]
    assert allowed_of({"tools": TOOLS, "tool_choice": "required"}, "hy_v3:x", Reasoning.OPEN, texts) == texts[:1]
