"""Translates the body of a Responses request into the gRPC API's."""

from collections.abc import Sequence
from itertools import groupby

import orjson

from farspan.common import limits
from farspan.protos.v1 import inference_pb2 as pb
from farspan.rpc.errors import invalid
from farspan.services.api.custom_tools import as_arguments
from farspan.services.api.json_fields import Fields, json_text
from farspan.services.api.openai_json import DETAILS, EFFORTS, effort_level
from farspan.services.gateway.http.body import check_counts, check_inner_counts, parse_json
from farspan.services.gateway.http.protocol import Completion
from farspan.services.gateway.http.responses import schema
from farspan.services.gateway.http.responses.replies import ResponseEncoder
from farspan.services.gateway.http.responses.tools import ToolTable, flat_name
from farspan.services.gateway.http.translation import ConversationBuilder, convert

_NEEDS_STATE = "cannot be used, since this server stores nothing: send the whole conversation as input"
_FIELD_NAMES = {
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
# The fields that a response repeats.
_DEFAULTS: dict[str, object] = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_DEFAULTS |= dict.fromkeys(
    ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
)

Placed = tuple[schema.Item, str]
"""An item, and its name in errors."""


def read_response(data: bytes) -> Completion:
    """The model's name is not read: clients choose their tools by it, and the reply says which model it was."""
    fields = _parse(data)
    body = convert(fields.values, schema.Request)
    request = pb.ChatRequest(
        sampling=pb.SamplingParams(
            max_tokens=body.max_output_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k,
            seed=body.seed,
        ),
        cache_salt=body.cache_salt or "",
        priority=body.priority or 0,
        routing_hint=body.prompt_cache_key or "",
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body.text.format if body.text else None),
    )
    conversation = request.conversation
    builder = ConversationBuilder(conversation, "input")
    tools = ToolTable(builder)
    tools.add(body.tools or (), "tools")
    if body.instructions:
        builder.begin("system", "instructions")
        builder.add_text(body.instructions)
    _add_items(builder, tools, [schema.Message("user", body.input)] if isinstance(body.input, str) else body.input)
    if body.tool_choice is not None:
        conversation.tool_choice.CopyFrom(tools.choice(body.tool_choice))
    if body.reasoning and (effort := body.reasoning.effort):
        conversation.thinking_mode, conversation.reasoning_effort = EFFORTS[effort], effort_level(effort)
    conversation.template_kwargs_json = json_text(body.chat_template_kwargs, "chat_template_kwargs")

    given = {name: _DEFAULTS[name] if (it := fields.values.get(name)) is None else it for name in _DEFAULTS}
    settings = {name: orjson.Fragment(json_text(value, name) or "null") for name, value in given.items()}
    encoder = ResponseEncoder(settings | {"store": False}, tools.declared)
    return Completion(request, encoder, bool(body.stream), builder.field_names | _FIELD_NAMES)


def _parse(data: bytes) -> Fields:
    body = parse_json(data)
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if body.values.get(name):
            raise invalid(name, _NEEDS_STATE)
    body.refuse("truncation", "disabled")
    body.refuse("top_logprobs", 0)
    check_counts(body, input=limits.MESSAGES, tools=limits.TOOLS)
    check_inner_counts(body, "input", content=limits.CONTENT_PARTS, output=limits.CONTENT_PARTS)
    items = body.values.get("input")
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, dict) and item.get("type") is None:
            item["type"] = "item_reference" if item.keys() <= {"id", "type"} and item.get("id") else "message"
        if isinstance(item, dict) and item["type"] == "item_reference":
            raise invalid(f"input[{index}]", f"is an item_reference, which {_NEEDS_STATE}")
    return body


def _response_format(form: schema.TextFormat | None) -> pb.ResponseFormat | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_schema" and form.schema is None:
        raise invalid("text.format.schema", "is required")
    return pb.ResponseFormat(json_schema=json_text(form.schema, "text.format.schema") or '{"type": "object"}')


def _add_items(builder: ConversationBuilder, tools: ToolTable, items: Sequence[schema.Item]) -> None:
    placed = ((item, f"input[{index}]") for index, item in enumerate(items))
    for is_output, run in groupby(placed, lambda it: _is_assistants(it[0])):
        if is_output:
            _add_assistant(builder, list(run))
            continue
        for item, param in run:
            if isinstance(item, schema.AdditionalTools):
                tools.add(item.tools, f"{param}.tools")
            elif isinstance(item, schema.Message):
                builder.begin(item.role, param)
                _add_parts(builder, item.content, f"{param}.content")
            elif isinstance(item, schema.CallOutput):
                builder.begin_result(item.call_id, param, "call_id")
                _add_parts(builder, item.output, f"{param}.output")


def _is_assistants(item: schema.Item) -> bool:
    if isinstance(item, schema.Message):
        return item.role == "assistant"
    return isinstance(item, schema.Reasoning | schema.FunctionCall | schema.CustomCall)


def _add_assistant(builder: ConversationBuilder, run: list[Placed]) -> None:
    """A run of reasoning, messages and calls is one turn."""
    texts, thoughts = list[str](), list[str]()
    for item, param in run:
        if isinstance(item, schema.Reasoning):
            thoughts += (it.text for it in item.content or item.summary or ())
        elif isinstance(item, schema.Message):
            texts += (_text_of(part, f"{param}.content[{index}]") for index, part in enumerate(_parts(item.content)))
    builder.begin_assistant(texts, thoughts, run[0][1])
    for item, param in run:
        if isinstance(item, schema.FunctionCall):
            builder.add_call(item.call_id, flat_name(item.name, item.namespace), item.arguments, param, "arguments")
        elif isinstance(item, schema.CustomCall):
            builder.add_call(
                item.call_id, flat_name(item.name, item.namespace), as_arguments(item.input), param, "input"
            )


def _add_parts(builder: ConversationBuilder, content: str | list[schema.Part], param: str) -> None:
    for index, part in enumerate(_parts(content)):
        if isinstance(part, schema.Image):
            builder.add_image(pb.Image(url=part.image_url, detail=DETAILS[part.detail or "auto"]), f"{param}[{index}]")
        else:
            builder.add_text(_text_of(part, param))


def _parts(content: str | list[schema.Part]) -> Sequence[schema.Part]:
    return [schema.Text(content)] if isinstance(content, str) else content


def _text_of(part: schema.Part, param: str) -> str:
    if isinstance(part, schema.Image):
        raise invalid(param, "must be text in an assistant's message")
    return part.refusal if isinstance(part, schema.Refusal) else part.text
