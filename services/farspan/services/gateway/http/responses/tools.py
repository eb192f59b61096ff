"""The tools of a Responses request, as the flat list of functions that a model sees."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import Tool
from farspan.rpc.errors import invalid
from farspan.services.api.custom_tools import as_function
from farspan.services.api.json_fields import json_text
from farspan.services.api.openai_json import TOOL_MODES, allowed_tools
from farspan.services.gateway.http.responses import schema
from farspan.services.gateway.http.translation import ConversationBuilder, convert


@dataclass(frozen=True, slots=True)
class DeclaredTool:
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ToolTable:
    def __init__(self, builder: ConversationBuilder) -> None:
        self._builder = builder
        self.declared: dict[str, DeclaredTool] = {}  # by the name that the model uses

    def add(self, tools: Iterable[dict[str, Any]], param: str, namespace: schema.Namespace | None = None) -> None:
        """Hosted tools, which only OpenAI can run, are skipped."""
        space, preface = (namespace.name, namespace.description) if namespace else (None, None)
        for index, given in enumerate(tools):
            kind, own_param = given.get("type"), f"{param}[{index}]"
            if kind == "namespace" and namespace is None:
                inner = convert(given, schema.Namespace, own_param)
                self.add(inner.tools, f"{own_param}.tools", inner)
            elif kind in ("function", "custom"):
                tool = _custom(given, own_param) if kind == "custom" else _function(given, own_param)
                declared, tool.name = DeclaredTool(tool.name, space, kind == "custom"), flat_name(tool.name, space)
                tool.description, preface = "\n\n".join(filter(None, (preface, tool.description))), None
                self.declared[tool.name] = declared
                self._builder.add_tool(tool, own_param)
            elif not isinstance(kind, str):
                raise invalid(f"{own_param}.type", "is required, as a string")

    def choice(self, choice: str | schema.NamedFunction | schema.AllowedTools) -> pb.ToolChoice:
        if isinstance(choice, str):
            return pb.ToolChoice(mode=TOOL_MODES[choice])
        if isinstance(choice, schema.NamedFunction):
            return pb.ToolChoice(name=flat_name(choice.name, choice.namespace))
        names = []
        for index, given in enumerate(choice.tools):
            if given.get("type") in ("function", "custom"):
                tool = convert(given | {"type": "function"}, schema.NamedFunction, f"tool_choice.tools[{index}]")
                names.append(flat_name(tool.name, tool.namespace))
        return allowed_tools(TOOL_MODES[choice.mode], names)


def _function(given: dict[str, Any], param: str) -> Tool:
    tool = convert(given, schema.Function, param)
    parameters, shown = json_text(tool.parameters, f"{param}.parameters"), tool.strict is not None
    return Tool(
        name=tool.name,
        description=tool.description or "",
        parameters_json=parameters,
        strict=bool(tool.strict),
        shows_strict=shown,
    )


def _custom(given: dict[str, Any], param: str) -> Tool:
    tool = convert(given, schema.Custom, param)
    form = tool.format or schema.CustomFormat()
    if (form.syntax is None) != (form.definition is None):
        raise invalid(f"{param}.format", "needs both syntax and definition")
    return as_function(tool.name, tool.description or "", form.syntax or "", form.definition or "")
