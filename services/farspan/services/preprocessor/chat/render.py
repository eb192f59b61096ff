"""Checks a conversation and shapes it for one chat template, so that nothing in it is silently left out."""

import json
from collections.abc import Callable, Iterator
from itertools import groupby

from farspan.common.errors import one_line
from farspan.common.json_text import count_values, read_json_text
from farspan.common.limits import VALUES, OverLimit
from farspan.parser_service.engine.dialects import Dialect
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.inference_pb2 import TOOL_MODE_NONE, Conversation, Message, ToolCall
from farspan.rpc.errors import check_limit, invalid, refusal
from farspan.services.preprocessor.chat.template import ChatTemplate, JsonObject, TemplateRefusal
from farspan.services.preprocessor.chat.template_traits import TemplateTraits
from farspan.services.preprocessor.chat.thinking import with_thinking_mode
from farspan.services.preprocessor.media.marks import MediaMarks
from farspan.services.preprocessor.media.parts import part_name

_INSTRUCTION_ROLES = ("system", "developer", "root")
_ROLES = (*_INSTRUCTION_ROLES, "user", "assistant", "tool")


def render_conversation(
    conversation: Conversation,
    template: ChatTemplate,
    traits: TemplateTraits,
    dialect: Dialect | None,
    marks: MediaMarks,
) -> str:
    if not conversation.messages:
        raise invalid("messages", "must have at least one message")
    if shows_tools(conversation) and not traits.shows_tools:
        raise invalid("tools", "cannot be used: this model's chat template has no place for them")
    check_limit("messages", sum(count_values(text.encode()) for text in _json_texts(conversation)), VALUES)
    variables = json_object(conversation.template_kwargs_json, "chat_template_kwargs")
    if reserved := variables.keys() & template.reserved_names:
        raise invalid("chat_template_kwargs", f"cannot set {min(reserved)}")
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(conversation.tools)]
    messages = [_message(message, index, traits, marks) for index, message in enumerate(conversation.messages)]
    variables = with_thinking_mode(variables, conversation.thinking_mode)
    messages = _place_tool_history(messages, traits, lambda calls: _calls_as_text(calls, dialect, template))
    messages = _place_instructions(messages, traits)
    for message in messages:
        message["content"] = marks.to_content(message["content"], traits.takes_strings)
    try:
        prompt = template.render(messages, tools if shows_tools(conversation) else None, variables)
    except TemplateRefusal as error:
        raise invalid("messages", f"were refused by the model's chat template: {error}") from None
    except OverLimit as error:
        raise refusal("messages", error) from None
    if dialect and variables.get("thinking_mode") == "disabled" and dialect.opens_reasoning(template.ending(prompt)):
        prompt += template.trust(dialect.think_closer)  # the template has no switch
    return prompt


def shows_tools(conversation: Conversation) -> bool:
    """Whether the prompt lists the tools.

    With `tool_choice` none they only mislead, but removing them from a running tool loop would invalidate its cached
    prefix.
    """
    if conversation.tool_choice.mode == TOOL_MODE_NONE and not any(turn.tool_calls for turn in conversation.messages):
        return False
    return bool(conversation.tools)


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
    arguments = json_object(call.arguments_json, f"{param}.arguments", may_be_cut=True)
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
    return {"type": "function", "function": function}


def json_object(text: str, param: str, may_be_cut: bool = False) -> JsonObject:
    """Parses a field that holds a JSON object. Blank text and `null` are the empty object."""
    try:
        value = read_json_text(text, may_be_cut) if text.strip() else None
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
        messages = _results_in_call_order(messages)
    for message in messages:
        if "tool_calls" in message and not traits.shows_tool_calls:
            calls = as_text([call["function"] for call in message.pop("tool_calls")])
            message["content"] = _paragraphs(message["content"], calls)
        if message["role"] == "tool" and not traits.shows_tool_results:
            message["role"] = "user"
    return messages


def _results_in_call_order(messages: list[JsonObject]) -> list[JsonObject]:
    """Sorts tool results by their calls. Without ids, the model can pair the two only by position."""
    ordered: list[JsonObject] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            rank = {call["id"]: index for index, call in enumerate(ordered[-1].get("tool_calls", ()))}
            if all(result.get("tool_call_id") in rank for result in run):
                run.sort(key=lambda result, rank=rank: rank[result["tool_call_id"]])  # type: ignore[misc]
        ordered += run
    return ordered


def _place_instructions(messages: list[JsonObject], traits: TemplateTraits) -> list[JsonObject]:
    """For a template that shows only one system message: join the leading ones, and make later ones user text.

    A later one stays where it is, since moving it to the top would change the prefix that the cache holds.
    """
    if traits.shows_first_system and traits.shows_later_system:
        return messages
    placed = messages[:1] if messages[0]["role"] == "root" else []
    end = len(placed)
    if traits.shows_first_system:
        end = next(
            (i for i, message in enumerate(messages) if message["role"] not in _INSTRUCTION_ROLES), len(messages)
        )
        if leading := messages[len(placed) : end]:
            role = "system" if leading[0]["role"] == "root" else leading[0]["role"]
            placed.append({"role": role, "content": _paragraphs(*(message["content"] for message in leading))})
    waiting: list[str] = []
    for message in messages[end:]:
        if message["role"] in _INSTRUCTION_ROLES:
            waiting.append(message["content"])
            continue
        if waiting and message["role"] == "user":  # one turn, since some templates insist that roles alternate
            message["content"] = _paragraphs(*waiting, message["content"])
        elif waiting:
            placed.append({"role": "user", "content": _paragraphs(*waiting)})
        waiting = []
        placed.append(message)
    return [*placed, {"role": "user", "content": _paragraphs(*waiting)}] if waiting else placed


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
