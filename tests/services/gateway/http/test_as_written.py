"""Requests as people and their libraries write them give the prompt that the plain request gives."""

import json

import pytest

from tests.support.fuzzing import ARGUMENTS, SAMPLING, SCHEMA
from tests.support.wire import CHAT, TEXT, post

SCHEMA_NULLS = dict.fromkeys(["type", "enum", "items", "anyOf", "$ref", "not", "pattern", "minimum", "required"])


def conversation(text="é"):
    function = {"name": f"f{text}", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
    calls = [
        {"id": text, "function": {"name": f"f{text}", "arguments": arguments}}
        for arguments in (json.dumps({text: text}), {text: text}, json.dumps({"cut": text + " off"})[:-3])
    ]
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "name": text, "content": [text, {"type": "text", "text": text}]},
        {"role": "assistant", "reasoning": text, "content": text, "tool_calls": calls},
        {"role": "tool", "tool_call_id": text, "content": text},
    ]
    form = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}
    fields = {"stop": [text], "cache_salt": text, "chat_template_kwargs": {text: text}, "response_format": form}
    return {"messages": messages, "tools": [{"function": function}], "stop_token_ids": [1], "seed": 1, **fields}


async def work_for(stack, body, path=CHAT):
    """What the worker is asked for."""
    stack.worker.script = [65]
    assert (outcome := await post(stack.http, path, body)).status == 200, outcome
    request = stack.worker.requests[-1]
    return request.prompt_token_ids, request.sampling, request.grammar, request.cache_salt


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
async def test_a_body_from_a_file_that_windows_saved(stack, encoding):
    text = "\n\n" + json.dumps(conversation(), indent="\t", ensure_ascii=False) + "\n\n"
    assert await work_for(stack, text.replace("\n", "\r\n").encode(encoding)) == await work_for(stack, conversation())


async def test_a_body_in_another_encoding_or_with_a_slip_is_told_where(stack):
    assert (
        await post(stack.http, TEXT, '{"prompt": "é"}'.encode("cp1252"))
    ).message == "body is not UTF-8: see byte 12"
    assert "line 2 column 1" in (await post(stack.http, TEXT, b'{"prompt": "q"\n"n": 1}')).message


@pytest.mark.parametrize("half", ["\ud83d", "\ude00"])
async def test_a_lone_surrogate_anywhere_is_the_replacement_character(stack, half):
    cut, mended = f"🙂\\ud83d{half}", "🙂\\ud83d\ufffd"
    expected = await work_for(stack, conversation(mended))
    assert await work_for(stack, conversation(cut)) == expected
    unescaped = json.dumps(conversation(cut), ensure_ascii=False).encode(errors="surrogatepass")
    assert await work_for(stack, unescaped) == expected
    assert await work_for(stack, {"prompt": cut, "seed": 1}, TEXT) == await work_for(
        stack, {"prompt": mended, "seed": 1}, TEXT
    )
    assert await stack.client.tokenize(cut) == await stack.client.tokenize(mended)


async def test_null_for_every_optional_field(stack):
    def nulls(names, **given):
        return dict.fromkeys(names.split()) | given

    function = nulls("description parameters strict", name="f")
    call = nulls("id type", function=nulls("arguments", name="f"))
    turn = "name content reasoning reasoning_content tool_call_id tool_calls function_call refusal audio"
    messages = [
        nulls(turn, role="user", content="q"),
        nulls(turn, role="assistant", tool_calls=[call]),
        nulls(turn, role="tool"),
    ]
    unused = " ".join(SAMPLING) + " max_tokens max_completion_tokens logprobs top_logprobs tool_choice response_format"
    unused += " parallel_tool_calls thinking_mode reasoning_effort chat_template_kwargs functions echo best_of user"
    body = nulls(unused, messages=messages, tools=[nulls("type", function=function)], seed=1)
    plain = json.loads(json.dumps(body), object_hook=lambda it: {k: v for k, v in it.items() if v is not None})
    assert await work_for(stack, body) == await work_for(stack, plain)
    text = {"prompt": "q", "max_tokens": 5, "seed": 1}
    assert await work_for(stack, nulls(unused, **text | {"max_tokens": 5.0}), TEXT) == await work_for(stack, text, TEXT)


async def test_null_keywords_in_a_schema_are_absent(stack):
    def request(schema):
        form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": None}}
        return {"prompt": "q", "seed": 1, "stop_token_ids": [1], "response_format": form}

    dumped = SCHEMA_NULLS | SCHEMA | {"properties": {k: SCHEMA_NULLS | v for k, v in SCHEMA["properties"].items()}}
    grammars = [(await work_for(stack, request(it), TEXT))[2].lark for it in (dumped, SCHEMA)]
    assert grammars[0] == grammars[1]
    await work_for(stack, conversation() | {"tools": [{"function": {"name": "f", "parameters": dumped}}]})


async def test_a_schema_may_have_an_integer_bound_of_over_64_bits(stack):
    """JavaScript writes 1e20 in digits."""
    schema = {"type": "object", "properties": {"a": {"type": "number", "minimum": 1, "maximum": 10**20}}}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    grammar = (await work_for(stack, {"prompt": "q", "stop_token_ids": [1], "response_format": form}, TEXT))[2]
    assert "minimum" in grammar.lark


async def test_content_as_a_string_or_as_parts_and_arguments_in_any_form(stack):
    def history(content, arguments):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        turns = [{"role": role, "content": content} for role in ("system", "user", "assistant", "tool")]
        turns[2]["tool_calls"] = calls
        return {"messages": turns, "seed": 1}

    expected = await work_for(stack, history("a\r\n\r\nb", ARGUMENTS))
    assert await work_for(stack, history([{"type": "text", "text": "a\r\n\r\nb"}], json.dumps(ARGUMENTS))) == expected
    assert (
        await work_for(stack, history(["a\r\n\r\nb"], "\ufeff" + json.dumps(ARGUMENTS, indent=1) + "\r\n")) == expected
    )
    expected = await work_for(stack, history("", {}))
    for nothing in ("", " ", "null", None):
        assert await work_for(stack, history([], nothing)) == expected


async def test_a_long_integer_is_a_number_like_any_other(stack):
    def body(temperature):
        return {"prompt": "q", "seed": 1, "temperature": temperature}

    assert await work_for(stack, body(10**20), TEXT) == await work_for(stack, body(1e20), TEXT)
    assert "temperature must be finite" in (await post(stack.http, TEXT, body(10**400))).message
