"""A response's output items: each kind's JSON, and the events between its `output_item.added` and `.done`."""

import secrets
from collections.abc import Iterator

from farspan.services.api.custom_tools import input_of
from farspan.services.gateway.http.blocks import Block, Kind
from farspan.services.gateway.http.protocol import Json
from farspan.services.gateway.http.responses.tools import DeclaredTool

Event = tuple[str, Json]
"""An event's name after "response.", and its fields."""


class OutputItem:
    """A function call, and the base of the other kinds."""

    type, id_prefix, event, key = "function_call", "fc", "function_call_arguments", "arguments"

    def __init__(self, block: Block, tool: DeclaredTool) -> None:
        self._block, self._tool = block, tool
        self._place: Json = {"item_id": f"{self.id_prefix}_{secrets.token_hex(12)}", "output_index": block.index}

    def item(self, is_done: bool) -> Json:
        status = "in_progress" if not is_done else "completed" if self._block.is_complete else "incomplete"
        return {"type": self.type, "id": self._place["item_id"], "status": status, **self._fields(is_done)}

    def opening(self) -> Iterator[Event]:
        yield from ()

    def delta(self, text: str) -> Iterator[Event]:
        yield f"{self.event}.delta", self._place | {"delta": text}

    def closing(self) -> Iterator[Event]:
        yield f"{self.event}.done", self._place | {self.key: self._text()}

    def _text(self) -> str:
        return self._block.text

    def _fields(self, is_done: bool) -> Json:
        namespace = {"namespace": self._tool.namespace} if self._tool.namespace else {}
        return {"call_id": self._block.call_id, "name": self._tool.name, **namespace, self.key: self._text() * is_done}


class _CustomCall(OutputItem):
    """Its input comes in one delta, since it is inside the JSON of the arguments."""

    type, id_prefix, event, key = "custom_tool_call", "ctc", "custom_tool_call_input", "input"

    def delta(self, text: str) -> Iterator[Event]:
        yield from ()

    def closing(self) -> Iterator[Event]:
        yield from super().delta(self._text())
        yield from super().closing()

    def _text(self) -> str:
        return input_of(self._block.text)


class _Reasoning(OutputItem):
    type, id_prefix, event, key = "reasoning", "rs", "reasoning_text", "text"

    def opening(self) -> Iterator[Event]:
        self._place["content_index"] = 0
        yield from ()

    def _fields(self, is_done: bool) -> Json:
        return {"summary": [], "content": [{"type": "reasoning_text", "text": self._text()}] * is_done}


class _Message(OutputItem):
    type, id_prefix, event, key = "message", "msg", "output_text", "text"

    def opening(self) -> Iterator[Event]:
        self._place |= {"content_index": 0, "logprobs": []}
        yield "content_part.added", self._place | {"part": self._part()}

    def closing(self) -> Iterator[Event]:
        yield from super().closing()
        yield "content_part.done", self._place | {"part": self._part()}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text(), "annotations": [], "logprobs": []}

    def _fields(self, is_done: bool) -> Json:
        return {"role": "assistant", "content": [self._part()] * is_done}


def output_item(block: Block, tool: DeclaredTool) -> OutputItem:
    call = _CustomCall if tool.is_custom else OutputItem
    return {Kind.REASONING: _Reasoning, Kind.TEXT: _Message}.get(block.kind, call)(block, tool)
