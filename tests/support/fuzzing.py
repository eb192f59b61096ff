"""Valid requests, and seeded ways of spoiling them: as JSON, as protobuf messages, as bytes and as HTTP.

The only URLs are data URLs, and a server under test allows no host, so nothing is ever fetched.
"""

import base64
import copy
import gzip
import json
import zlib

from google.protobuf.descriptor import FieldDescriptor

from farspan.parser_service.engine.dialects import DIALECTS
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.parser_pb2 import ParseRequest, ParseSettings, ParseStream, ParseText
from tests.support.media_files import encoded, numbered_frames, quadrants, saved, texture, url_part
from tests.support.wire import CHAT, TEXT, field, varint

NUMBERS = [0, 1, -1, 2, 3, 20, 129, 2**31, 2**32 - 1, 2**53 + 1, 2**63 - 1, -(2**63), 2**64, 10**400]
NUMBERS += [0.5, -0.0, 5e-324, 1e-40, 1e38, 1e308, -1e308, float("inf"), float("-inf"), float("nan")]
STRINGS = ["", " ", "\0", "\r\n", "\ud800", "a\udfff", "\ufeff", "🙂", "\U0010ffff", "é" * 300, "{", "{}", "[]", "null"]
STRINGS += ['{"a": "\\ud800"}', '{"a": NaN}', '{"a": [1, "', "{{ 1 }}", "%s%n", "\\", '"', "KEY", "~", "NAME", "<", "1"]
STRINGS += ["]~b]", "[e~[", "]<]image[>[", "]<]minimax[>[", "<mm:think>", "#", "#/$defs/P", "#/properties", "#/%ff/~2"]
STRINGS += ["(", "[", "a{2,1}", "(?=a)b", r"\1", r"\p{L}+", "[^\\s\\S]", "a{,3}", "^$", "(|)*", r"\u{110000}", "[z-a]"]
STRINGS += ["data:,", "data:;base64,AAAA", "data:;base64,%é"]
PATTERN_PIECES = [*'^$.|*+?a"é', "(a|b)", "()", "{2}", "{0,3}", r"\d", r"\b", r"\n", r"\x00", r"[^\s\S]", "[]", "(?:"]
WORDS = ["system", "developer", "root", "user", "assistant", "tool", "text", "image_url", "video_url", "image", "low"]
WORDS += ["function", "auto", "none", "required", "json_object", "json_schema", "enabled", "disabled", "f", "g"]
WORDS += ["object", "array", "string", "integer", "number", "boolean", "null", "date", "email", *DIALECTS]
KEYWORDS = ["type", "enum", "const", "properties", "required", "additionalProperties", "items", "prefixItems", "$ref"]
KEYWORDS += ["$defs", "anyOf", "oneOf", "allOf", "not", "nullable", "pattern", "format", "minimum", "maximum", "source"]
KEYWORDS += ["exclusiveMinimum", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
KEYWORDS += ["self", "messages", "content", "role", "name", "strict", "stream", "max_completion_tokens", "echo", "fps"]

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 5},
        "points": {"type": "array", "items": {"$ref": "#/$defs/P"}, "minItems": 1, "maxItems": 2},
        "unit": {"anyOf": [{"enum": ["c", 1, {"a": [2]}]}, {"const": "f"}]},
    },
    "required": ["code", "points"],
    "additionalProperties": False,
    "$defs": {"P": {"type": "number", "minimum": 1, "maximum": 9}},
}
ARGUMENTS = {"code": "NO", "points": [1, 2.5], "unit": {"a": [2]}}
SAMPLING = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1, "seed": 1, "n": 1}
SAMPLING |= {"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"65": 1}, "stop": ["zz"], "min_tokens": 0}
SAMPLING |= {"stop_token_ids": [7], "ignore_eos": False, "cache_salt": "s", "return_token_ids": True, "model": ""}
SAMPLING |= {"stream": True, "stream_options": {"include_usage": True}}
METHODS = ["GET", "PUT", "HEAD", "OPTIONS", "DELETE", "PATCH", "TRACE", "post", "", "P\0ST"]
PATHS = ["/", "/health", "/metrics", "/v1/models", "/v1/models/%ff", "/v1/models/\xff", "/v1/models/%00%2f..", "*"]
PATHS += [
    "/v1/models/%ed%a0%80",
    "/\xe9",
    "/v1//completions",
    f"{CHAT}/",
    f"{TEXT}?\xff=%",
    "/" + "a" * 9000,
    "//[",
    "",
]
IDS = ["", "\xff\xfe", "a" * 200, "a" * 9000, f"00-{'1' * 32}-{'1' * 16}-01", "a=b,,=\x7f"]
HEADERS = {
    "Content-Type": ["", "text/plain; charset=nonsense", "multipart/form-data", "application/json; charset=utf-16"],
    "Content-Encoding": ["gzip", "deflate", "br", "zstd", "identity", "gzip, gzip", "\xff"],
    "Transfer-Encoding": ["chunked", "gzip", "chunked, chunked"],
    "Content-Length": ["0", "5", "-1", "1e3", "9" * 30, "100000", ""],
    "Expect": ["100-continue", "\xff"],
    "Connection": ["upgrade", "keep-alive"],
    "Upgrade": ["h2c", "websocket"],
    "Host": ["", "[", "\xff:port"],
    "Cookie": ["=;;\xff"],
    **dict.fromkeys(("X-Request-Id", "X-Session-ID", "traceparent", "tracestate", "Authorization"), IDS),
}


def valid_bodies():
    """(route, body) pairs that between them use every field."""

    def chat(*messages, **fields):
        return CHAT, {"messages": [*messages] or [{"role": "user", "content": "q"}], "max_tokens": 3, **fields}

    def showing(kind, data, **settings):
        url = "data:;base64," + base64.b64encode(data).decode()
        parts = [{"type": "text", "text": "q"}, {"type": kind, kind: {"url": url, "detail": "low", **settings}}]
        return chat({"role": "user", "content": parts})

    function = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
    tools = [{"type": "function", "function": function}, {"function": {"name": "g"}}]
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps(ARGUMENTS)}}]
    calls += [{"id": "2", "function": {"name": "g", "arguments": ARGUMENTS}}]
    history = [{"role": "system", "content": "s"}, {"role": "user", "name": "u", "content": ["q"]}]
    history += [{"role": "assistant", "reasoning_content": "r", "content": "c", "tool_calls": calls}]
    history += [{"role": "tool", "tool_call_id": number, "content": "r"} for number in "21"]
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    return [
        chat(*history, tools=tools[1:], chat_template_kwargs={"enable_thinking": True, "a": [1]}),
        chat(**SAMPLING, logprobs=True, top_logprobs=2, thinking_mode="enabled", reasoning_effort="low"),
        chat(tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=40),
        chat(tools=tools, tool_choice={"type": "function", "function": {"name": "f"}}),
        chat(response_format=form, max_tokens=20),
        *(showing("image_url", saved(quadrants(28, 28), kind)) for kind in ("PNG", "JPEG")),
        showing("video_url", encoded(numbered_frames(2)), fps=1),
        (TEXT, {"prompt": "q", "max_tokens": 3, "logprobs": 2, **SAMPLING}),
        (TEXT, {"prompt": [[1, 2]], "max_tokens": 20, "response_format": form}),
    ]


def valid_agent_bodies():
    """For the routes that have no gRPC twin."""
    picture = url_part("image", saved(texture(56, 56)))["image_url"]["url"]
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": picture.partition(",")[2]},
    }
    call = {"type": "tool_use", "id": "1", "name": "f", "input": ARGUMENTS}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [image, {"type": "tool_reference", "tool_name": "f"}],
    }
    turns = [
        ("user", "Hi"),
        ("assistant", [{"type": "thinking", "thinking": "Hm", "signature": ""}, call]),
        ("user", [result]),
    ]
    prompt = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [{"role": role, "content": content} for role, content in turns],
        "tools": [{"name": "f", "input_schema": {"type": "object"}, "strict": True}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 2},
    }
    custom = {
        "type": "custom",
        "name": "g",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'},
    }
    response = {
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": picture}],
            },
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "custom_tool_call", "call_id": "1", "name": "g", "namespace": "n", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "done"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [custom]}],
        "reasoning": {"effort": "low"},
        "max_output_tokens": 4,
        "priority": 1,
    }
    return [
        ("/v1/messages", prompt | {"max_tokens": 4, "stop_sequences": ["x"], "stream": True}),
        ("/v1/messages/count_tokens", prompt),
        ("/v1/responses", response),
        ("/v1/responses", response | {"stream": True}),
        (
            "/v1/completions",
            {"prompt": ["a", [5, 6]], "echo": True, "logprobs": 1, "prompt_logprobs": 2, "priority": -1},
        ),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"choice": ["b", "c"]}}),
        ("/tokenize", {"prompt": "a", "add_special_tokens": False, "return_token_strs": True}),
        ("/detokenize", {"tokens": [5, 6]}),
    ]


def random_schema(rng, depth=0):
    """Well formed, as a rule, but nothing need fit it."""

    def inner():
        return random_schema(rng, depth + 1)

    def some(values, *keywords):
        return {keyword: rng.choice(values) for keyword in keywords if rng.random() < 0.5}

    counts, bounds = [0, 1, 2, 3, 129], [0, 1, -1, 0.5, 0.7, 1e-9, 1e30, -(2**63), 2**64]
    kinds = [
        lambda: {"type": rng.choice(["integer", "number"]), **some(bounds, "minimum", "maximum", "exclusiveMaximum")},
        lambda: {"type": "string", **some(counts, "minLength", "maxLength"), **some(WORDS, "format")},
        lambda: {"pattern": "".join(rng.choices(PATTERN_PIECES, k=rng.randrange(4)))},
        lambda: {"enum": [junk(rng, "") for _ in range(2)]},
        lambda: rng.choice([{"$ref": "#"}, {"$ref": "#/properties/a"}, {"type": "null"}, {}, True]),
        lambda: {rng.choice(["anyOf", "oneOf"]): [inner(), inner()]},
        lambda: {
            "type": "array",
            **some([inner(), False], "items"),
            **some([[inner()]], "prefixItems"),
            **some(counts, "minItems", "maxItems"),
        },
        lambda: {
            "properties": {key: inner() for key in ("a", rng.choice(STRINGS))},
            **some([["a"], ["b"]], "required"),
            **some(counts, "minProperties", "maxProperties"),
            **some([True, False, inner()], "additionalProperties"),
        },
    ]
    return rng.choice(kinds if depth < 2 else kinds[:5])()


def enforcing(rng, schema):
    body = {"messages": [{"role": "user", "content": "q"}], "seed": 1, "max_tokens": 12, "thinking_mode": "disabled"}
    body["stop_token_ids"] = rng.choices([[], list(b'{"')], [19, 1])[0]
    if rng.random() < 0.7:
        return body | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    function = {"name": "f", "parameters": {"properties": {"a": schema}, "required": ["a"]}, "strict": True}
    return body | {"tools": [{"function": function}], "tool_choice": "required", "max_tokens": 110}


def valid_parse_request(rng):
    dialect = rng.choice(list(DIALECTS.values()))
    text = f"so{dialect.think_closer}well" + dialect.write_calls([("f", ARGUMENTS)])
    parsing = ParseSettings(dialect=dialect.name, tools=[Tool(name="f", parameters_json=json.dumps(SCHEMA))])
    parsing.starts_in_reasoning = rng.random() < 0.5
    opened = [ParseStream(id=1, parsing=parsing), ParseStream(id=2, parsing=parsing, stop=["zz"], hidden_token_ids=[7])]
    tokens = {"stream_ids": [2], "token_counts": [len(text)], "token_ids": text.encode()}
    return ParseRequest(open=opened, texts=[ParseText(stream_id=1, text=text)], finish=[1, 2], **tokens)


def junk(rng, like=None):
    """Often of the same type as `like`, so that it gets past the first checks."""
    if rng.random() < 0.6 and isinstance(like, str | int | float):
        return not like if isinstance(like, bool) else rng.choice(STRINGS + WORDS if isinstance(like, str) else NUMBERS)
    value = rng.choice(rng.choice([NUMBERS, STRINGS, WORDS, [None, True, False, [], {}]]))
    for _ in range(rng.choices([0, 1, 2, 40, 140], [20, 8, 3, 1, 1])[0]):
        value = [value] if rng.random() < 0.5 else {rng.choice(KEYWORDS): value}
    return copy.deepcopy(value)


def spoil_json(rng, value):
    value = json.loads(json.dumps(value))  # with no part shared
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (places := list(_places(value))):
            break
        parent, key = rng.choice(places)
        old, move = parent[key], rng.random()
        if isinstance(old, str) and old.startswith("data:;base64,") and len(old) > 40 and move < 0.9:
            parent[key] = old[:13] + base64.b64encode(spoil_bytes(rng, base64.b64decode(old[13:]))).decode()
        elif move < 0.55:
            parent[key] = junk(rng, old)
        elif move < 0.65 and key != "max_tokens":
            del parent[key]
        elif move < 0.75:
            other, other_key = rng.choice(places)
            parent[key] = copy.deepcopy(other[other_key])
        elif isinstance(parent, list):
            parent += copy.deepcopy([old] * rng.choice([1, 3]))
        else:
            parent[rng.choice(KEYWORDS + STRINGS if move > 0.95 else KEYWORDS)] = junk(rng, rng.choice([1, "", None]))
    return value


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def spoil_bytes(rng, data):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randint(0, len(data))
        end = min(len(data), start + rng.choice([0, 1, 1, 2, 20]))
        noise = [
            b"",
            rng.randbytes(end - start),
            data[start:end] * 2,
            b"\xff" * 11,
            b"\0",
            b"\xed\xa0\x80",
            b"[" * 2000,
        ]
        data = data[:start] if rng.random() < 0.15 else data[:start] + rng.choice(noise) + data[end:]
    return data


def spoil_message(rng, message):
    """Sets, clears or repeats a field somewhere in it, used or not."""
    described = rng.choice([*message.DESCRIPTOR.fields, *(it for it, _ in message.ListFields() for _ in range(3))])
    name, value = described.name, getattr(message, described.name)
    try:
        if rng.random() < 0.1 and name not in ("sampling", "max_tokens"):
            message.ClearField(name)
        elif described.message_type and described.message_type.GetOptions().map_entry:
            value[rng.choice(NUMBERS)] = rng.choice(NUMBERS)
        elif described.message_type and described.is_repeated:
            if value and rng.random() < 0.2:
                value.append(rng.choice(value))
            spoil_message(rng, rng.choice(value) if value and rng.random() < 0.9 else value.add())
        elif described.message_type:
            spoil_message(rng, value)
        elif described.is_repeated:
            value.extend([_scalar(rng, described, "")] * rng.choice([1, 2, 100]))
        else:
            setattr(message, name, _scalar(rng, described, value))
    except (TypeError, ValueError, OverflowError):
        pass  # protobuf cannot hold that value


def _scalar(rng, described, old):
    if described.type == FieldDescriptor.TYPE_BYTES:
        return spoil_bytes(rng, old)
    if described.type != FieldDescriptor.TYPE_STRING:
        return rng.random() < 0.5 if described.type == FieldDescriptor.TYPE_BOOL else rng.choice(NUMBERS)
    if "json" in described.name and rng.random() < 0.8:
        return json.dumps(spoil_json(rng, ARGUMENTS if "arguments" in described.name else SCHEMA))
    if len(old) > 20 and rng.random() < 0.8:
        return spoil_bytes(rng, old.encode()).decode(errors="ignore")
    return rng.choice(STRINGS + WORDS)


def spoilt_encodings(rng, message):
    """What a call carries in place of `message`: nearly always one message."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        spoil_message(rng, message)
    data, move = message.SerializeToString(), rng.random()
    if move < 0.1:
        data += field(15, bytes(9000))  # a long message is decoded another way
    if move < 0.25:
        stray = varint(rng.randrange(1, 130)) + rng.randbytes(rng.randrange(9))
        data = rng.choice([data + stray, spoil_bytes(rng, data)])
    return [data] * rng.choices([1, 0, 2], [60, 1, 2])[0]


def spoilt_http(rng, path, body):
    """A whole HTTP request."""
    text = json.dumps(body, ensure_ascii=False, indent=rng.choice([None, 1]))
    data = text.encode(rng.choices(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"], [12, 1, 1, 1])[0])
    headers = {"Host": "a", "Connection": "close"}
    if rng.random() < 0.2:
        headers["Content-Encoding"], pack = rng.choice([("gzip", gzip.compress), ("deflate", zlib.compress)])
        data = pack(data)
    data = spoil_bytes(rng, data) if rng.random() < 0.4 else data
    if rng.random() < 0.2:
        headers["Transfer-Encoding"], data = "chunked", b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data)
    else:
        headers["Content-Length"] = str(len(data))
    for name in rng.sample(list(HEADERS), rng.choice([0, 1, 1, 3])):
        headers[name] = rng.choice(HEADERS[name])
    line = ["POST", path, "HTTP/1.1"]
    if rng.random() < 0.3:
        line[:2] = rng.choice([*METHODS, *["GET"] * 8]), rng.choice([path, *PATHS])
    if rng.random() < 0.1:
        line[2] = rng.choice(["HTTP/1.0", "HTTP/2.0", "HTTP/9", ""])
    head = "\r\n".join([" ".join(line), *map(": ".join, headers.items()), "", ""]).encode("latin-1")
    return spoil_bytes(rng, head + data) if rng.random() < 0.15 else head + data
