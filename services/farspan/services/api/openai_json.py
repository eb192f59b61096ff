"""OpenAI-style JSON to protobuf, for the HTTP API and the Python client. Types are checked here, values further on."""

from typing import Any

from farspan.common import limits
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import Tool
from farspan.rpc.errors import check_limit, invalid
from farspan.services.api.custom_tools import as_arguments, as_function
from farspan.services.api.json_fields import Fields, token_ids, typed
from farspan.services.api.response_formats import response_format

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
    "prompt_logprobs": int,
}
THINKING_MODES = {
    "enabled": pb.THINKING_MODE_ENABLED,
    "disabled": pb.THINKING_MODE_DISABLED,
    "adaptive": pb.THINKING_MODE_ADAPTIVE,
}
EFFORTS = {"none": pb.THINKING_MODE_DISABLED} | dict.fromkeys(
    ("minimal", "low", "medium", "high", "xhigh", "max"), pb.THINKING_MODE_ENABLED
)
DETAILS = {
    "auto": pb.DETAIL_UNSPECIFIED,
    "default": pb.DETAIL_UNSPECIFIED,
    "low": pb.DETAIL_LOW,
    "high": pb.DETAIL_HIGH,
    "original": pb.DETAIL_HIGH,
}
TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


def chat_request(body: Fields) -> pb.ChatRequest:
    """The request for a chat body, in which `logprobs` is a count, as in SamplingParams."""
    return pb.ChatRequest(
        conversation=conversation(body),
        parallel_tool_calls=body.get("parallel_tool_calls", bool),
        thinking_token_budget=body.get("thinking_token_budget", int),
        **_shared_fields(body),
    )


def generate_request(body: Fields) -> pb.GenerateRequest:
    special_tokens = body.get("add_special_tokens", bool)
    request = pb.GenerateRequest(
        echo=bool(body.get("echo", bool)), add_special_tokens=special_tokens, **_shared_fields(body)
    )
    prompt = body.values.get("prompt")
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    check_limit("prompt", len(prompts), limits.PROMPTS)
    if len(prompts) == 1:
        _set_prompt(request, prompts[0], "prompt")
    for index, each in enumerate(prompts if len(prompts) > 1 else ()):
        _set_prompt(request.prompts.prompts.add(), each, f"prompt[{index}]")
    return request


def _set_prompt(target: pb.GenerateRequest | pb.Prompt, prompt: Any, param: str) -> None:
    if isinstance(prompt, list):
        target.token_ids.SetInParent()
        target.token_ids.ids.extend(token_ids(prompt, param))
    elif isinstance(prompt, str):
        target.text = typed(prompt, str, param)
    else:
        raise invalid(param, "is required, as a string or an array of token ids")


def conversation(body: Fields) -> pb.Conversation:
    body.require("messages", list)
    modes = (
        body.one_of("thinking_mode", THINKING_MODES),
        body.child("thinking").one_of("type", THINKING_MODES),
        body.one_of("reasoning_effort", EFFORTS),
    )
    return pb.Conversation(
        messages=[_message(message) for message in body.children("messages")],
        tools=[_tool(tool) for tool in body.children("tools")],
        template_kwargs_json=body.object_as_text("chat_template_kwargs"),
        thinking_mode=next(filter(None, modes), pb.THINKING_MODE_UNSPECIFIED),
        reasoning_effort=effort_level(body.get("reasoning_effort", str)),
        tool_choice=_tool_choice(body),
        continue_final_message=bool(body.get("continue_final_message", bool)),
        add_generation_prompt=body.get("add_generation_prompt", bool),
    )


def effort_level(effort: str | None) -> str:
    """What a template is told. "none" is no level: it turns thinking off."""
    return "" if effort in (None, "none") else str(effort)


def _tool_choice(body: Fields) -> pb.ToolChoice | None:
    if not isinstance(body.values.get("tool_choice"), dict):
        mode = body.one_of("tool_choice", TOOL_MODES)
        return None if mode is None else pb.ToolChoice(mode=mode)
    choice = body.child("tool_choice")
    if choice.get("type", str) != "allowed_tools":
        return pb.ToolChoice(name=_definition(choice).require("name", str))
    allowed = choice.child("allowed_tools")
    names = [_definition(tool).require("name", str) for tool in allowed.children("tools")]
    return allowed_tools(allowed.one_of("mode", TOOL_MODES) or pb.TOOL_MODE_AUTO, names)


def allowed_tools(mode: pb.ToolMode.ValueType, names: list[str]) -> pb.ToolChoice:
    if not names and mode == pb.TOOL_MODE_REQUIRED:
        raise invalid("tool_choice", "requires a call, but allows no tool")
    return pb.ToolChoice(mode=mode if names else pb.TOOL_MODE_NONE, allowed_names=names)


def _definition(fields: Fields) -> Fields:
    """The inner object of a tool, a call or a choice, which is named after its type."""
    fields.refuse("type", "function", "custom")
    return fields.child(fields.get("type", str) or "function")


def _shared_fields(body: Fields) -> dict[str, Any]:
    return {
        "model": body.get("model", str),
        "sampling": _sampling(body),
        "routing_hint": body.get("prompt_cache_key", str),
        "cache_salt": body.get("cache_salt", str),
        "priority": body.get("priority", int),
        "return_token_ids": body.get("return_token_ids", bool),
        "response_format": response_format(body),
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
        reasoning=fields.get("reasoning_content", str) or fields.get("reasoning", str) or _reasoning_details(fields),
        tool_call_id=fields.get("tool_call_id", str) or "",
        tool_calls=[_tool_call(call) for call in fields.children("tool_calls")],
    )
    content = fields.values.get("content")
    if isinstance(content, list):
        thoughts = []
        for index, part in enumerate(content):
            param = f"{fields.param('content')}[{index}]"
            if isinstance(part, dict) and part.get("type") == "thinking":
                thoughts.append(Fields(part, param).require("thinking", str))
            else:
                message.parts.append(_part(part, param))
        message.reasoning = message.reasoning or "".join(thoughts)
    elif content is not None or message.role not in ("assistant", "tool"):  # a tool may return nothing
        message.content = fields.require("content", str)
    return message


def _reasoning_details(message: Fields) -> str:
    """Reasoning as MiniMax and OpenRouter send it. Encrypted entries have no text, and are left out."""
    details = list(message.children("reasoning_details"))
    return "".join(it.get("text", str) or "" for it in details) or "".join(
        it.get("summary", str) or "" for it in details
    )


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
    raise invalid(fields.param("type"), f"must be text, thinking, image_url or video_url, not {kind[:40]!r}")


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
    long_side = settings.get("max_long_side_pixel", int)
    return settings, source | {"detail": settings.one_of("detail", DETAILS), "max_long_side_pixel": long_side}


def _tool(fields: Fields) -> Tool:
    definition = _definition(fields)
    name, description = definition.require("name", str), definition.get("description", str) or ""
    if fields.get("type", str) == "custom":
        if not definition.child("format").one_of("type", {"text": False, "grammar": True}):
            return as_function(name, description)
        grammar = definition.child("format").child("grammar")
        grammar.one_of("syntax", dict.fromkeys(("lark", "regex")))
        return as_function(name, description, grammar.require("syntax", str), grammar.require("definition", str))
    strict, parameters = definition.get("strict", bool), definition.object_as_text("parameters")
    return Tool(
        name=name,
        description=description,
        parameters_json=parameters,
        strict=bool(strict),
        shows_strict=strict is not None,
    )


def _tool_call(fields: Fields) -> pb.ToolCall:
    call = _definition(fields)
    if fields.get("type", str) == "custom":
        arguments = as_arguments(call.get("input", str) or "")
    elif isinstance(call.values.get("arguments"), dict):
        arguments = call.object_as_text("arguments")
    else:
        arguments = "" if isinstance(call.values.get("arguments"), list) else call.get("arguments", str) or ""
    return pb.ToolCall(id=fields.get("id", str) or "", name=call.require("name", str), arguments_json=arguments)
