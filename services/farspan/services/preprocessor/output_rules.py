"""How a request's output is parsed, and the grammar that constrains it."""

import json
from collections.abc import Iterable
from typing import Any

from farspan.common import limits
from farspan.parser_service.engine.dialects import Dialect
from farspan.parser_service.engine.schema import check_schema
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.parser_pb2 import ParseSettings
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt, PrepareRequest
from farspan.protos.v1.worker_pb2 import Grammar
from farspan.rpc.errors import check_limit, invalid, refusal, too_large
from farspan.services.preprocessor.chat.render import json_object
from farspan.services.preprocessor.chat.thinking import ChatPrompt
from farspan.services.preprocessor.grammars.formats import Format
from farspan.services.preprocessor.grammars.reply import Calling, Function, Reasoning, chat_reply, json_reply
from farspan.services.preprocessor.grammars.schemas import Schema

_CALLING = {
    pb.TOOL_MODE_UNSPECIFIED: Calling.OPTIONAL,
    pb.TOOL_MODE_AUTO: Calling.OPTIONAL,
    pb.TOOL_MODE_NONE: Calling.FORBIDDEN,
    pb.TOOL_MODE_REQUIRED: Calling.REQUIRED,
}


def text_rules(request: PrepareRequest) -> PreparedPrompt:
    """The rules for output that is not parsed: a `PreparedPrompt` with at most its grammar set."""
    content = _content(request)
    return PreparedPrompt(grammar=_grammar(content, (), "response_format") if content else None)


def chat_rules(
    request: PrepareRequest, dialect: Dialect | None, prompt: ChatPrompt, marker_ids: Iterable[int]
) -> PreparedPrompt:
    conversation, reasoning = request.conversation, prompt.reasoning
    if prompt.has_content and request.response_format.HasField("json_schema"):
        raise invalid("continue_final_message", "cannot be used with response_format once the content has begun")
    functions = [_function(tool, f"tools[{index}].parameters") for index, tool in enumerate(conversation.tools)]
    calling, chosen = _choose(conversation.tool_choice, functions)
    single_call = request.single_tool_call or conversation.tool_choice.HasField("name")
    limits_choice = calling is Calling.REQUIRED or (calling is Calling.OPTIONAL and len(chosen) < len(functions))
    limits_calls = limits_choice or (
        calling is Calling.OPTIONAL and (single_call or any(function.strict for function in functions))
    )
    if dialect is None:
        if limits_calls:
            param = "tool_choice" if limits_choice else "parallel_tool_calls" if single_call else "tools"
            raise invalid(
                param, "cannot be enforced, since this model's tool call format is unknown (see --tool-call-parser)"
            )
        return text_rules(request)

    rules = PreparedPrompt()
    if calling is not Calling.FORBIDDEN:
        rules.parsing.tools.extend(Tool(name=t.name, parameters_json=t.parameters_json) for t in conversation.tools)
    if calling is not Calling.FORBIDDEN or dialect.think_closer:
        settings = ParseSettings(
            dialect=dialect.name,
            starts_in_reasoning=reasoning is Reasoning.OPEN,
            starts_in_content=conversation.continue_final_message and reasoning is Reasoning.NONE,
            reasoning_only=calling is Calling.FORBIDDEN,
        )
        rules.parsing.MergeFrom(settings)
    content = _content(request)
    if content or limits_calls or (functions and calling is Calling.FORBIDDEN):
        reply = chat_reply(dialect, reasoning, calling, chosen, single_call, content)
        rules.grammar.CopyFrom(_grammar(reply, marker_ids, "tools" if chosen else "response_format"))
    return rules


def _function(tool: Tool, param: str) -> Function:
    parameters = _schema(tool.parameters_json, param) if tool.parameters_json.strip() else {"properties": {}}
    return Function(tool.name, parameters, tool.strict, param)


def _schema(text: str, param: str) -> Schema:
    schema = json_object(text, param)
    try:
        check_schema(schema)
    except ValueError as error:
        raise refusal(param, error, "" if isinstance(error, limits.OverLimit) else "is a bad schema: ") from None
    return schema


def _choose(choice: pb.ToolChoice, functions: list[Function]) -> tuple[Calling, list[Function]]:
    names: set[str] = set()
    for index, function in enumerate(functions):
        if function.name in names:
            raise invalid(f"tools[{index}].name", f"repeats {function.name[:200]!r}")
        names.add(function.name)
    if unknown := [name for name in choice.allowed_names if name not in names]:
        raise invalid("tool_choice", f"allows {unknown[0][:200]!r}, which is not one of the tools")
    names = set(choice.allowed_names) or names
    functions = [function for function in functions if function.name in names]
    if choice.HasField("name"):
        if choice.name not in names:
            allowed = "allowed " * bool(choice.allowed_names)
            raise invalid("tool_choice", f"names {choice.name[:200]!r}, which is not one of the {allowed}tools")
        return Calling.REQUIRED, [function for function in functions if function.name == choice.name]
    if (calling := _CALLING.get(choice.mode)) is None:
        raise invalid("tool_choice", f"has the unknown mode {choice.mode}")
    if calling is Calling.REQUIRED and not functions:
        raise invalid("tool_choice", "requires a call, but there are no tools")
    return (calling, functions) if functions and calling is not Calling.FORBIDDEN else (Calling.FORBIDDEN, [])


def _content(request: PrepareRequest) -> Format | None:
    if not request.response_format.HasField("json_schema"):
        return None
    return json_reply(_schema(request.response_format.json_schema, "response_format"))


def _grammar(reply: Any, marker_ids: Iterable[int], param: str) -> Grammar:
    try:
        encoded = json.dumps(reply, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except RecursionError:
        raise too_large(param, limits.SCHEMA_DEPTH) from None
    except ValueError:
        raise invalid(param, "cannot be enforced: it has a number that is NaN or infinite") from None
    check_limit(param, len(encoded), limits.GRAMMAR)
    return Grammar(format_json=encoded.decode(), marker_token_ids=marker_ids)
