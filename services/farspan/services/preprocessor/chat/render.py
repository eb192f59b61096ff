"""Checks a conversation and shapes it for one chat template, so that nothing in it is silently left out."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from farspan.common.errors import one_line
from farspan.common.json_text import count_values, read_json_text
from farspan.common.limits import VALUES, OverLimit
from farspan.parser_service.engine.dialects import Dialect
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.inference_pb2 import TOOL_MODE_NONE, Conversation, Message, ToolCall
from farspan.rpc.errors import check_limit, invalid, refusal
from farspan.services.preprocessor.chat.call_arguments import read_arguments
from farspan.services.preprocessor.chat.call_history import one_call_a_message, with_open_turn, with_short_ids
from farspan.services.preprocessor.chat.continuation import check_continuable, continue_final_message
from farspan.services.preprocessor.chat.default_variables import with_defaults
from farspan.services.preprocessor.chat.instructions import INSTRUCTION_ROLES, paragraphs, place_instructions
from farspan.services.preprocessor.chat.past_reasoning import with_reasoning
from farspan.services.preprocessor.chat.template import ChatTemplate, JsonObject, TemplateRefusal
from farspan.services.preprocessor.chat.template_set import TemplateSet
from farspan.services.preprocessor.chat.template_traits import TemplateTraits
from farspan.services.preprocessor.chat.thinking import (
    EFFORT,
    ChatPrompt,
    reasoning_after,
    with_reasoning_set,
    with_thinking,
)
from farspan.services.preprocessor.chat.tool_results import results_in_call_order
from farspan.services.preprocessor.media.marks import MediaMarks
from farspan.services.preprocessor.media.parts import part_name

_ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool")


def render_conversation(
    conversation: Conversation,
    templates: TemplateSet,
    dialect: Dialect | None,
    marks: MediaMarks,
    defaults: JsonObject | None = None,
) -> ChatPrompt:
    if not conversation.messages:
        raise invalid("messages", "must have at least one message")
    if conversation.continue_final_message:
        check_continuable(conversation.messages[-1])
    check_limit("messages", sum(count_values(text.encode()) for text in _json_texts(conversation)), VALUES)
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(conversation.tools)]
    has_tools = _shows_tools(conversation)
    listed = [tool for tool, given in zip(tools, conversation.tools, strict=True) if has_tools and not given.deferred]
    template, traits = templates.choose(has_tools, bool(listed))
    if listed and not traits.shows_tools:
        raise invalid("tools", "cannot be used: this model's chat template has no place for them")
    if traits.needs_whole_tools:
        listed = [tool | {"function": _whole(tool["function"])} for tool in listed]
    variables = _variables(conversation, template, defaults or {})
    variables = with_thinking(variables, conversation, template, traits.thinking, dialect)
    if dialect and dialect.when_thinking and traits.thinking.reads_thinking and variables.get("thinking"):
        dialect = dialect.when_thinking
    messages = [_message(message, index, traits, marks) for index, message in enumerate(conversation.messages)]
    messages = _place_tool_history(messages, traits, lambda calls: _calls_as_text(calls, dialect, template))
    messages = _fit_calls(place_instructions(messages, traits), traits)

    def render(messages: list[JsonObject], add_generation_prompt: bool) -> str:
        marks.shown.clear()
        shaped = [each | {"content": marks.to_content(each["content"], traits.takes_strings)} for each in messages]
        shaped = [with_reasoning(each, traits.reasoning_place) for each in shaped]
        return _run(partial(template.render, shaped, listed, add_generation_prompt=add_generation_prompt), variables)

    if conversation.continue_final_message:
        return replace(continue_final_message(messages, render, template, dialect), dialect=dialect)
    prompt = render(messages, adds_generation_prompt(conversation))
    if adds_generation_prompt(conversation):
        prompt = with_reasoning_set(prompt, variables, template, traits.thinking, dialect)
    return ChatPrompt(prompt, reasoning_after(prompt, template, dialect), dialect=dialect)


def adds_generation_prompt(conversation: Conversation) -> bool:
    return conversation.add_generation_prompt or not conversation.HasField("add_generation_prompt")


def _shows_tools(conversation: Conversation) -> bool:
    """Whether the model is told of the tools.

    With `tool_choice` none they only mislead, but removing them from a running tool loop would invalidate its cached
    prefix.
    """
    if conversation.tool_choice.mode == TOOL_MODE_NONE and not any(turn.tool_calls for turn in conversation.messages):
        return False
    return bool(conversation.tools)


def _variables(conversation: Conversation, template: ChatTemplate, defaults: JsonObject) -> JsonObject:
    variables = json_object(conversation.template_kwargs_json, "chat_template_kwargs")
    variables = with_defaults(variables, defaults, conversation)
    if reserved := variables.keys() & template.reserved_names:
        raise invalid("chat_template_kwargs", f"cannot set {min(reserved)}")
    return variables


def _run(render: Callable[[JsonObject], str], variables: JsonObject) -> str:
    """Renders with `variables`. A refusal is blamed on the reasoning effort if the template works without one."""
    try:
        return render(variables)
    except OverLimit as error:
        raise refusal("messages", error) from None
    except TemplateRefusal as error:
        problem = f"refused by the model's chat template: {error}"
    if EFFORT in variables:
        _run(render, {name: value for name, value in variables.items() if name != EFFORT})
        raise invalid(EFFORT, f"is {variables[EFFORT]!r:.40}, which was {problem}")
    raise invalid("messages", f"were {problem}")


def _json_texts(conversation: Conversation) -> Iterator[str]:
    yield conversation.template_kwargs_json
    yield from (tool.parameters_json for tool in conversation.tools)
    yield from (call.arguments_json for message in conversation.messages for call in message.tool_calls)


def _message(message: Message, index: int, traits: TemplateTraits, marks: MediaMarks) -> JsonObject:
    param, role = f"messages[{index}]", message.role
    if role not in _ROLES:
        raise invalid(f"{param}.role", f"must be system, developer, user, assistant or tool, not {role[:40]!r}")
    if message.content and message.parts:
        raise invalid(f"{param}.parts", "cannot be set together with content")
    for field in ("tool_calls", "reasoning"):
        if role != "assistant" and getattr(message, field):
            raise invalid(f"{param}.{field}", "belongs in an assistant message")
    if (role == "developer" and not traits.knows_developer) or (role == "root" and not traits.knows_root):
        role = "system"
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "reasoning": message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call, f"{param}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls)],
    }
    content = message.content or _joined_parts(message, index, traits.part_separator, marks)
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


def _joined_parts(message: Message, message_index: int, separator: str, marks: MediaMarks) -> str:
    pieces, previous = [], None
    for index, part in enumerate(message.parts):
        kind = part.WhichOneof("kind")
        if kind is None:
            raise invalid(part_name(message_index, index), "must be text, an image or a video")
        if kind == previous == "text":
            pieces.append(separator)
        pieces.append(part.text if kind == "text" else marks.mark(part_name(message_index, index)))
        previous = kind
    return "".join(pieces)


def _call(call: ToolCall, param: str) -> JsonObject:
    if not call.name:
        raise invalid(f"{param}.name", "must not be empty")
    try:
        arguments = read_arguments(call.arguments_json)
    except OverLimit as error:
        raise refusal(f"{param}.arguments", error) from None
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _calls_as_text(calls: list[JsonObject], dialect: Dialect | None, template: ChatTemplate) -> str:
    if dialect is None:
        return json.dumps(calls, ensure_ascii=False)
    # Only an opener at the very start is surely the dialect's own, and not text from the arguments.
    text = dialect.write_calls([(call["name"], call["arguments"]) for call in calls])
    opener = dialect.block_openers[0]
    return template.trust(opener) + text.removeprefix(opener)


def _tool(tool: Tool, param: str) -> JsonObject:
    if not tool.name:
        raise invalid(f"{param}.name", "must not be empty")
    function: JsonObject = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    if tool.parameters_json:
        function["parameters"] = json_object(tool.parameters_json, f"{param}.parameters")
    if tool.strict or tool.shows_strict:
        function["strict"] = tool.strict
    return {"type": "function", "function": function}


def _whole(function: JsonObject) -> JsonObject:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return function | {key: value for key, value in defaults.items() if key not in function}


def json_object(text: str, param: str) -> JsonObject:
    """Parses a field that holds a JSON object. Blank text and `null` are the empty object."""
    try:
        value = read_json_text(text) if text.strip() else None
    except OverLimit as error:
        raise refusal(param, error) from None
    except ValueError as error:
        raise invalid(param, f"is not valid JSON: {one_line(error)}") from None
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise invalid(param, "must be a JSON object")
    return value


def _place_tool_history(
    messages: list[JsonObject], traits: TemplateTraits, as_text: Callable[[list[JsonObject]], str]
) -> list[JsonObject]:
    """Rewrites as ordinary text the tool calls and results that the template would skip."""
    if not traits.shows_call_ids:
        messages = results_in_call_order(messages, traits.takes_lone_results)
    for message in messages:
        if "tool_calls" in message and not traits.shows_tool_calls:
            calls = as_text([call["function"] for call in message.pop("tool_calls")])
            message["content"] = paragraphs(message["content"], calls)
        if message["role"] == "tool" and not traits.shows_tool_results:
            message["role"] = "user"
    return messages


def _fit_calls(messages: list[JsonObject], traits: TemplateTraits) -> list[JsonObject]:
    if traits.speaks_after_results:
        messages = with_open_turn(messages)
    if traits.needs_short_ids:
        messages = with_short_ids(messages)
    return one_call_a_message(messages) if traits.takes_one_call else messages
