"""What Messages and Responses share in reading a body: typed parsing, and a conversation that remembers its fields."""

import re
from typing import Annotated, Any, TypeVar

import msgspec

from farspan.common import limits
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import Tool
from farspan.rpc.errors import check_limit, invalid

Parsed = TypeVar("Parsed")
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

_MISSING = re.compile(r"Object missing required field `(.+)`")


class Tagged(msgspec.Struct, tag_field="type"):
    """An object that its key "type" tells from the others that may stand in its place."""


def convert(value: Any, kind: type[Parsed], param: str = "") -> Parsed:
    """`value` as a msgspec type. Unknown keys are ignored. An error names its field, below `param`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at `$") if " - at `$" in str(error) else (str(error), "", "")
        param += path.removesuffix("`")
        if missing := _MISSING.fullmatch(problem):
            raise invalid(f"{param}.{missing[1]}".lstrip("."), "is required") from None
        raise invalid(param.lstrip(".") or "body", f"cannot be used: {problem[:200]}") from None


class ConversationBuilder:
    """Builds a conversation, with the body's own name for each of its fields. `param` is always such a name."""

    def __init__(self, conversation: pb.Conversation, messages_param: str) -> None:
        self.conversation = conversation
        self.field_names = {"messages": messages_param}
        self._num_parts = self._num_calls = 0

    @property
    def last_role(self) -> str:
        return self.conversation.messages[-1].role if self.conversation.messages else ""

    def begin(self, role: str, param: str) -> None:
        check_limit(self.field_names["messages"], len(self.conversation.messages) + 1, limits.MESSAGES)
        self.conversation.messages.add(role=role)
        self.field_names[self._last_path] = param

    def begin_result(self, call_id: str, param: str, id_key: str) -> None:
        self.begin("tool", param)
        self.conversation.messages[-1].tool_call_id = call_id
        self.field_names[f"{self._last_path}.tool_call_id"] = f"{param}.{id_key}"

    def add_text(self, text: str) -> None:
        self._add_part(pb.ContentPart(text=text))

    def add_image(self, image: pb.Image, param: str) -> None:
        self.field_names[f"{self._last_path}.content[{len(self.conversation.messages[-1].parts)}]"] = param
        self._add_part(pb.ContentPart(image=image))

    def begin_assistant(self, texts: list[str], thoughts: list[str], param: str) -> None:
        """An assistant's pieces are joined with nothing between, as the model wrote them. Its calls come next."""
        self.begin("assistant", param)
        message = self.conversation.messages[-1]
        message.content, message.reasoning = "".join(texts), "".join(thoughts)

    def add_call(self, call_id: str, name: str, arguments_json: str, param: str, arguments_key: str) -> None:
        self._num_calls += 1
        check_limit(self.field_names["messages"], self._num_calls, limits.TOOL_CALLS)
        calls = self.conversation.messages[-1].tool_calls
        path = f"{self._last_path}.tool_calls[{len(calls)}]"
        self.field_names |= {path: param, f"{path}.arguments": f"{param}.{arguments_key}"}
        calls.add(id=call_id, name=name, arguments_json=arguments_json)

    def add_tool(self, tool: Tool, param: str, parameters_key: str = "parameters") -> None:
        path = f"tools[{len(self.conversation.tools)}]"
        check_limit("tools", len(self.conversation.tools) + 1, limits.TOOLS)
        self.field_names |= {path: param, f"{path}.parameters": f"{param}.{parameters_key}"}
        self.conversation.tools.append(tool)

    @property
    def _last_path(self) -> str:
        return f"messages[{len(self.conversation.messages) - 1}]"

    def _add_part(self, part: pb.ContentPart) -> None:
        self._num_parts += 1
        check_limit(self.field_names["messages"], self._num_parts, limits.CONTENT_PARTS)
        self.conversation.messages[-1].parts.append(part)
