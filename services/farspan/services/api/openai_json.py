"""OpenAI-style JSON to protobuf, for the HTTP API and the Python client. Types are checked here, values further on."""

from typing import Any

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import Tool
from farspan.rpc.errors import invalid
from farspan.services.api.json_fields import Fields, token_ids, typed

SCALAR_SAMPLING_FIELDS: dict[str, type] = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "seed": int,
    "min_tokens": int,
    "max_tokens": int,
    "ignore_eos": bool,
    "n": int,
    "logprobs": int,
}
THINKING_MODES = {
    "enabled": pb.THINKING_MODE_ENABLED,
    "disabled": pb.THINKING_MODE_DISABLED,
    "adaptive": pb.THINKING_MODE_ADAPTIVE,
}
_EFFORTS = {"none": pb.THINKING_MODE_DISABLED} | dict.fromkeys(
    ("minimal", "low", "medium", "high", "xhigh", "max"), pb.THINKING_MODE_ENABLED
)
_DETAILS = {
    "auto": pb.DETAIL_UNSPECIFIED,
    "default": pb.DETAIL_UNSPECIFIED,
    "low": pb.DETAIL_LOW,
    "high": pb.DETAIL_HIGH,
}
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


def chat_request(body: Fields) -> pb.ChatRequest:
    """The request for a chat body, in which `logprobs` is a count, as in SamplingParams."""
    parallel = body.get("parallel_tool_calls", bool)
    return pb.ChatRequest(conversation=conversation(body), parallel_tool_calls=parallel, **_shared_fields(body))


def generate_request(body: Fields) -> pb.GenerateRequest:
    request = pb.GenerateRequest(**_shared_fields(body))
    prompt = body.values.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise invalid("prompt", "must be one prompt; send several as concurrent requests")
        prompt = prompt[0]
    if isinstance(prompt, list):
        request.token_ids.SetInParent()
        request.token_ids.ids.extend(token_ids(prompt, "prompt"))
    elif isinstance(prompt, str):
        request.text = typed(prompt, str, "prompt")
    else:
        raise invalid("prompt", "is required, as a string or an array of token ids")
    return request


def conversation(body: Fields) -> pb.Conversation:
    body.require("messages", list)
    effort = body.one_of("reasoning_effort", _EFFORTS)
    return pb.Conversation(
        messages=[_message(message) for message in body.children("messages")],
        tools=[_tool(tool) for tool in body.children("tools")],
        template_kwargs_json=body.object_as_text("chat_template_kwargs"),
        thinking_mode=body.one_of("thinking_mode", THINKING_MODES) or effort or pb.THINKING_MODE_UNSPECIFIED,
        tool_choice=_tool_choice(body),
    )


def _tool_choice(body: Fields) -> pb.ToolChoice | None:
    if isinstance(body.values.get("tool_choice"), dict):
        choice = body.child("tool_choice")
        choice.refuse("type", "function")
        return pb.ToolChoice(name=choice.child("function").require("name", str))
    mode = body.one_of("tool_choice", _TOOL_MODES)
    return None if mode is None else pb.ToolChoice(mode=mode)


def _response_format(body: Fields) -> pb.ResponseFormat | None:
    if body.get("response_format", dict) is None:
        return None
    fields = body.child("response_format")
    kind = fields.require("type", str)
    schema = fields.one_of("type", {"text": "", "json_object": '{"type": "object"}', "json_schema": ""})
    if kind == "json_schema":
        fields.child("json_schema").require("schema", dict)
        schema = fields.child("json_schema").object_as_text("schema")
    return pb.ResponseFormat(json_schema=schema) if schema else None


def _shared_fields(body: Fields) -> dict[str, Any]:
    return {
        "model": body.get("model", str),
        "sampling": _sampling(body),
        "cache_salt": body.get("cache_salt", str),
        "return_token_ids": body.get("return_token_ids", bool),
        "response_format": _response_format(body),
    }


def _sampling(body: Fields) -> pb.SamplingParams:
    scalars: dict[str, Any] = {name: body.get(name, kind) for name, kind in SCALAR_SAMPLING_FIELDS.items()}
    params = pb.SamplingParams(**scalars)
    stop = body.values.get("stop")
    if isinstance(stop, list):
        params.stop.extend(typed(item, str, "stop") for item in stop)
    elif stop := body.get("stop", str):
        params.stop.append(stop)
    params.stop_token_ids.extend(token_ids(body.get("stop_token_ids", list) or [], "stop_token_ids"))
    for key, bias in (body.get("logit_bias", dict) or {}).items():
        text = str(key)
        if not (text.isascii() and text.isdecimal() and len(text) <= 9):
            raise invalid("logit_bias", f"keys must be token ids, not {text[:40]!r}")
        params.logit_bias[int(text)] = typed(bias, float, "logit_bias")
    return params


def _message(fields: Fields) -> pb.Message:
    fields.refuse("function_call")
    message = pb.Message(
        role=fields.require("role", str),
        name=fields.get("name", str) or "",
        reasoning=fields.get("reasoning_content", str) or fields.get("reasoning", str) or "",
        tool_call_id=fields.get("tool_call_id", str) or "",
        tool_calls=[_tool_call(call) for call in fields.children("tool_calls")],
    )
    content = fields.values.get("content")
    if isinstance(content, list):
        for index, part in enumerate(content):
            message.parts.append(_part(part, f"{fields.param('content')}[{index}]"))
    elif content is not None or message.role not in ("assistant", "tool"):  # a tool may return nothing
        message.content = fields.require("content", str)
    return message


def _part(part: Any, param: str) -> pb.ContentPart:
    if isinstance(part, str):
        return pb.ContentPart(text=typed(part, str, param))
    fields = Fields(part, param)
    kind = fields.require("type", str)
    if kind in ("text", "refusal"):
        return pb.ContentPart(text=fields.require(kind, str))
    if kind in ("image", "image_url"):
        return pb.ContentPart(image=pb.Image(**_media_fields(fields, kind)[1]))
    if kind in ("video", "video_url"):
        settings, shared = _media_fields(fields, kind)
        return pb.ContentPart(video=pb.Video(fps=settings.get("fps", float), **shared))
    raise invalid(fields.param("type"), f"must be text, image_url or video_url, not {kind[:40]!r}")


def _media_fields(part: Fields, kind: str) -> tuple[Fields, dict[str, Any]]:
    """The object that has the part's settings, and the fields that Image and Video share."""
    source: dict[str, Any]
    if not kind.endswith("_url"):  # for the Python client, since JSON has no bytes
        if not isinstance(data := part.values.get("data"), bytes | bytearray | memoryview):
            raise invalid(part.param("type"), f"must be {kind}_url, unless the part has bytes in data")
        settings, source = part, {"data": bytes(data)}
    elif isinstance(part.values.get(kind), str):
        settings, source = part, {"url": part.get(kind, str)}
    else:
        settings = part.child(kind)
        source = {"url": settings.require("url", str)}
    settings.refuse("max_long_side_pixel")
    return settings, source | {"detail": settings.one_of("detail", _DETAILS)}


def _tool(fields: Fields) -> Tool:
    fields.refuse("type", "function")
    function = fields.child("function")
    return Tool(
        name=function.require("name", str),
        description=function.get("description", str) or "",
        parameters_json=function.object_as_text("parameters"),
        strict=bool(function.get("strict", bool)),
    )


def _tool_call(fields: Fields) -> pb.ToolCall:
    fields.refuse("type", "function")
    function = fields.child("function")
    is_object = isinstance(function.values.get("arguments"), dict)
    arguments = function.object_as_text("arguments") if is_object else function.get("arguments", str)
    return pb.ToolCall(
        id=fields.get("id", str) or "", name=function.require("name", str), arguments_json=arguments or ""
    )
