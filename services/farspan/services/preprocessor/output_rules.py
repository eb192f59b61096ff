"""How a request's output is parsed, the grammar that constrains it, and the checks of its finished values."""

import json
from collections.abc import Iterable, Sequence
from functools import partial

from farspan.common import limits
from farspan.common.lark_text import TooComplex
from farspan.parser_service.engine.dialects import Dialect
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.parser_pb2 import ParseSettings
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt, PrepareRequest
from farspan.protos.v1.worker_pb2 import ThinkingBudget
from farspan.rpc.errors import invalid, too_large
from farspan.services.preprocessor.chat.thinking import ChatPrompt
from farspan.services.preprocessor.grammars.bare_json_reply import BareJsonWriter
from farspan.services.preprocessor.grammars.budget import Budget
from farspan.services.preprocessor.grammars.calls import call_syntax
from farspan.services.preprocessor.grammars.demands import (
    CONTENT_PARAM,
    Arguments,
    is_binding,
    read_arguments,
    read_content,
)
from farspan.services.preprocessor.grammars.harmony_reply import HarmonyWriter
from farspan.services.preprocessor.grammars.reply import Calling, Reasoning, ReplyWriter, UserLark
from farspan.services.preprocessor.grammars.tag_notation import Tags
from farspan.services.preprocessor.grammars.values import ANY, ANY_OBJECT, Value, typing_schema

_CALLING = {
    pb.TOOL_MODE_UNSPECIFIED: Calling.OPTIONAL,
    pb.TOOL_MODE_AUTO: Calling.OPTIONAL,
    pb.TOOL_MODE_NONE: Calling.FORBIDDEN,
    pb.TOOL_MODE_REQUIRED: Calling.REQUIRED,
}
_WRITERS: dict[str, type[ReplyWriter]] = {"openai": HarmonyWriter, "llama3_json": BareJsonWriter}


def text_rules(request: PrepareRequest) -> PreparedPrompt:
    """The rules for output that is not parsed: a `PreparedPrompt` with at most its grammar and checks set."""
    rules = PreparedPrompt()
    if _has_format(request):
        _constrain(rules, request, None, Reasoning.NONE, Calling.FORBIDDEN, {}, Budget())
    return rules


def chat_rules(
    request: PrepareRequest, dialect: Dialect | None, prompt: ChatPrompt, marker_ids: Iterable[int]
) -> PreparedPrompt:
    conversation, reasoning, tools = request.conversation, prompt.reasoning, request.conversation.tools
    if prompt.has_content and _has_format(request):
        raise invalid("continue_final_message", "cannot be used with response_format once the content has begun")
    if request.thinking_token_budget < -1:
        raise invalid("thinking_token_budget", f"must be at least -1, not {request.thinking_token_budget}")
    calling, chosen = _choose(conversation.tool_choice, tools)
    limits_choice = calling is Calling.REQUIRED or (calling is Calling.OPTIONAL and len(chosen) < len(tools))
    limits_calls = limits_choice or (
        calling is Calling.OPTIONAL and (_is_single(request) or any(map(is_binding, tools)))
    )
    if dialect is None:
        if limits_calls:
            param = "tool_choice" if limits_choice else "parallel_tool_calls" if _is_single(request) else "tools"
            raise invalid(
                param, "cannot be enforced, since this model's tool call format is unknown (see --tool-call-parser)"
            )
        return text_rules(request)

    rules, budget = PreparedPrompt(), Budget()
    arguments = {
        tool.name: read_arguments(tool, f"tools[{index}]", calling is Calling.REQUIRED, tool.name in chosen, budget)
        for index, tool in enumerate(tools if calling is not Calling.FORBIDDEN else ())
    }
    has_budget = (
        request.HasField("thinking_token_budget") and request.thinking_token_budget >= 0 and reasoning != Reasoning.NONE
    )
    limits_reasoning = has_budget and dialect.can_reason_again  # the budget alone would close only the first
    if _has_format(request) or limits_calls or limits_reasoning or (tools and calling is Calling.FORBIDDEN):
        allowed = {name: it for name, it in arguments.items() if name in chosen}
        _constrain(rules, request, dialect, reasoning, calling, allowed, budget)
    if has_budget:
        opener = (
            "" if reasoning is Reasoning.OPEN else min([dialect.think_opener, *dialect.short_think_openers], key=len)
        )
        rules.grammar.thinking_budget.CopyFrom(
            ThinkingBudget(
                max_tokens=min(request.thinking_token_budget, 2**32 - 1),
                opener=opener,
                closer=dialect.think_closer,
                enders=dialect.block_openers if arguments else (),
            )
        )
    if rules.HasField("grammar"):
        rules.grammar.marker_token_ids.extend(marker_ids)
    if calling is not Calling.FORBIDDEN or dialect.think_closer:
        settings = ParseSettings(
            dialect=dialect.name,
            tools=[
                Tool(name=name, parameters_json=it.parameters_json, strict=bool(it.check))
                for name, it in arguments.items()
            ],
            starts_in_reasoning=reasoning is Reasoning.OPEN,
            starts_in_content=_starts_in_content(request, reasoning),
            reasoning_only=calling is Calling.FORBIDDEN,
            verbatim_content=_has_format(request),
        )
        rules.parsing.CopyFrom(settings)
    return rules


def _has_format(request: PrepareRequest) -> bool:
    return request.response_format.WhichOneof("kind") is not None


def _starts_in_content(request: PrepareRequest, reasoning: Reasoning) -> bool:
    return reasoning is Reasoning.NONE and (request.conversation.continue_final_message or _has_format(request))


def _is_single(request: PrepareRequest) -> bool:
    return request.single_tool_call or request.conversation.tool_choice.HasField("name")


def _constrain(
    rules: PreparedPrompt,
    request: PrepareRequest,
    dialect: Dialect | None,
    reasoning: Reasoning,
    calling: Calling,
    arguments: dict[str, Arguments],
    budget: Budget,
) -> None:
    """Sets the grammar and the checks. If the grammar would be too large, it keeps only the syntax."""
    content, content_check = read_content(request.response_format, budget)
    if calling is Calling.REQUIRED:
        content = content_check = None
    rules.grammar.source = "tools" if arguments and not isinstance(content, UserLark) else CONTENT_PARAM
    rules.grammar.user_lark = content.text if isinstance(content, UserLark) else ""
    values = {name: it.value for name, it in arguments.items()}
    writer_class = _WRITERS.get(dialect.family, ReplyWriter) if dialect else ReplyWriter
    new_writer = partial(writer_class, dialect, reasoning, _starts_in_content(request, reasoning))
    try:
        writer = new_writer()
        rules.grammar.lark = writer.write(content, calling, values, _is_single(request))
        enforced = {it.grammar for it in arguments.values() if it.grammar} - writer.scalars.unenforced
    except TooComplex:
        values, enforced = dict.fromkeys(arguments, ANY_OBJECT), set()
        try:
            loose = ANY if isinstance(content, Value) else content
            rules.grammar.lark = new_writer().write(loose, calling, values, _is_single(request))
        except TooComplex:
            raise too_large(rules.grammar.source, limits.GRAMMAR) from None
    rules.checks.extend(it.check for it in arguments.values() if it.check and it.grammar not in enforced)
    rules.checks.extend([content_check] if content_check else [])
    if dialect and (syntax := call_syntax(dialect)) and isinstance(syntax.notation, Tags):
        for name, value in values.items():
            if value is not ANY_OBJECT:
                arguments[name].parameters_json = json.dumps(typing_schema(value), ensure_ascii=False)


def _choose(choice: pb.ToolChoice, tools: Sequence[Tool]) -> tuple[Calling, set[str]]:
    """Whether there are calls, and the names of the tools that may be called."""
    names: set[str] = set()
    for index, tool in enumerate(tools):
        if tool.name in names:
            raise invalid(f"tools[{index}].name", f"repeats {tool.name[:200]!r}")
        names.add(tool.name)
    if unknown := [name for name in choice.allowed_names if name not in names]:
        raise invalid("tool_choice", f"allows {unknown[0][:200]!r}, which is not one of the tools")
    names = set(choice.allowed_names) or names
    if choice.HasField("name"):
        if choice.name not in names:
            allowed = "allowed " * bool(choice.allowed_names)
            raise invalid("tool_choice", f"names {choice.name[:200]!r}, which is not one of the {allowed}tools")
        return Calling.REQUIRED, {choice.name}
    if (calling := _CALLING.get(choice.mode)) is None:
        raise invalid("tool_choice", f"has the unknown mode {choice.mode}")
    if calling is Calling.REQUIRED and not names:
        raise invalid("tool_choice", "requires a call, but there are no tools")
    return (calling, names) if names and calling is not Calling.FORBIDDEN else (Calling.FORBIDDEN, set())
