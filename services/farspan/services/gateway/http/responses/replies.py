"""Replies as OpenAI's responses and their events."""

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH
from farspan.protos.v1.inference_pb2 import Reply, Usage
from farspan.rpc.errors import RequestError
from farspan.services.gateway.http.blocks import Change, ContentBlocks
from farspan.services.gateway.http.errors import http_status
from farspan.services.gateway.http.protocol import Accepted, Json, typed_event
from farspan.services.gateway.http.responses.items import Event, output_item
from farspan.services.gateway.http.responses.tools import DeclaredTool

_ERROR_CODES = {400: "invalid_prompt", 413: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseEncoder:
    """The `ReplyEncoder` of Responses. `settings` are the request's fields that a response repeats."""

    id_prefix = "resp_"

    def __init__(self, settings: Json, tools: Mapping[str, DeclaredTool]) -> None:
        self._settings, self._tools = settings, tools
        self._blocks, self._sequence_numbers = ContentBlocks(), count()
        self._response = Json()
        self._output: list[Json] = []

    def start(self, accepted: Accepted) -> bytes:
        header = accepted.header
        self._response = {"id": self.id_prefix + header.id, "object": "response", "created_at": int(time.time())}
        self._response |= {"model": header.model, "seed": header.seed, "status": "in_progress", "output": []}
        self._response |= {"error": None, "incomplete_details": None, "usage": None, **self._settings}
        return self._frame([(name, {"response": self._response}) for name in ("created", "in_progress")])

    def add(self, reply: Reply) -> bytes:
        events = list(self._item_events(reply))
        if reply.HasField("usage"):
            response = self._finished(reply)
            events.append((response["status"], {"response": response}))
        return self._frame(events)

    def keep_alive(self) -> bytes:
        """Codex's idle timer ignores comments, and this event changes nothing for any client."""
        return self._frame([("in_progress", {"response": self._response})] if self._response else [])

    def fail(self, error: RequestError) -> bytes:
        status = http_status(error)
        code = "server_error" if status == 500 else error.reason or _ERROR_CODES.get(status, "server_error")
        failed = {"status": "failed", "output": self._output, "error": {"code": code, "message": error.message}}
        return self._frame([("failed", {"response": self._response | failed})])

    def whole(self, reply: Reply) -> Json:
        for _ in self._item_events(reply):
            pass
        return self._finished(reply)

    def _frame(self, events: Iterable[Event]) -> bytes:
        numbered = zip(events, self._sequence_numbers, strict=False)
        return b"".join(
            [typed_event({"type": f"response.{name}", "sequence_number": n, **it}) for (name, it), n in numbered]
        )

    def _finished(self, reply: Reply) -> Json:
        ending: Json = {"status": "completed", "output": self._output, "usage": _usage(reply.usage)}
        if reply.choices[-1].finish_reason == FINISH_REASON_LENGTH:
            ending |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._response | ending

    def _item_events(self, reply: Reply) -> Iterator[Event]:
        for change, block in (step for delta in reply.choices for step in self._blocks.feed(delta)):
            if change is Change.OPEN:
                self._open = output_item(block, self._tools.get(block.name) or DeclaredTool(block.name))
                yield "output_item.added", {"output_index": block.index, "item": self._open.item(is_done=False)}
                yield from self._open.opening()
            elif change is Change.APPEND:
                yield from self._open.delta(block.pieces[-1])
            else:
                self._output.append(self._open.item(is_done=True))
                yield from self._open.closing()
                yield "output_item.done", {"output_index": block.index, "item": self._output[-1]}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
