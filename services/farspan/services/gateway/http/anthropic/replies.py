"""Replies as Anthropic's messages and their events."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

import orjson

from farspan.common.json_text import read_json_text, without_lone_surrogates
from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH
from farspan.protos.v1.inference_pb2 import ChoiceDelta, Reply, Usage
from farspan.rpc.errors import RequestError
from farspan.services.gateway.http.anthropic.errors import error_body
from farspan.services.gateway.http.blocks import Block, Change, ContentBlocks, Kind, Step
from farspan.services.gateway.http.protocol import Accepted, Json, typed_event

_SIGNATURE = "unsigned"  # clients want one, and send it back unread
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
MAX_PINGS = 20  # in a row; Claude Code gives up after ten minutes without a delta


class MessageEncoder:
    """The `ReplyEncoder` of Messages."""

    id_prefix = "msg_"

    def __init__(self, expects_thinking: bool) -> None:
        self._first_kind = Kind.REASONING if expects_thinking else Kind.TEXT
        self._blocks, self._message = ContentBlocks(), Json()
        self._num_pings = 0
        self._has_call = False

    def start(self, accepted: Accepted) -> bytes:
        header, self._room = accepted.header, accepted.max_model_len - accepted.num_prompt_tokens
        self._message = {"id": self.id_prefix + header.id, "type": "message", "role": "assistant"}
        self._message |= {"model": header.model, "content": [], "stop_reason": None, "stop_sequence": None}
        self._message["seed"] = header.seed
        usage = _usage(Usage(prompt_tokens=accepted.num_prompt_tokens))
        return typed_event({"type": "message_start", "message": self._message | {"usage": usage}})

    def add(self, reply: Reply) -> bytes:
        events = [event for delta in reply.choices for event in _block_events(self._feed(delta))]
        self._num_pings = 0 if events else self._num_pings
        if reply.HasField("usage"):
            ending = {"type": "message_delta", "delta": self._stop(reply), "usage": _usage(reply.usage)}
            events += ending, {"type": "message_stop"}
        return b"".join(map(typed_event, events))

    def keep_alive(self) -> bytes:
        """Pings, and after a long silence empty deltas, which need an open block."""
        if not self._message:
            return b""
        self._num_pings += 1
        events: list[Json] = [{"type": "ping"}]
        if self._num_pings > MAX_PINGS:
            if self._blocks.current is None:
                events += _block_events(self._blocks.open(Kind.TEXT if self._blocks.num_blocks else self._first_kind))
            assert self._blocks.current is not None
            events.append(_delta(self._blocks.current, ""))
        return b"".join(map(typed_event, events))

    def fail(self, error: RequestError) -> bytes:
        return typed_event(error_body(error))

    def whole(self, reply: Reply) -> Json:
        content = [_content(block) for change, block in self._feed(reply.choices[0]) if change is Change.CLOSE]
        return self._message | self._stop(reply) | {"content": content, "usage": _usage(reply.usage)}

    def _feed(self, delta: ChoiceDelta) -> Iterator[Step]:
        self._has_call |= bool(delta.tool_calls)
        return self._blocks.feed(delta)

    def _stop(self, reply: Reply) -> Json:
        last = reply.choices[-1]
        if last.matched_stop:
            reason = "stop_sequence"
        elif last.finish_reason == FINISH_REASON_LENGTH:
            reason = "max_tokens" if reply.usage.completion_tokens < self._room else "model_context_window_exceeded"
        else:
            reason = "tool_use" if self._has_call else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.matched_stop or None}


def _block_events(steps: Iterable[Step]) -> Iterator[Json]:
    for change, block in steps:
        if change is Change.OPEN:
            empty = _content(block) | ({"signature": ""} if block.kind is Kind.REASONING else {})
            yield {"type": "content_block_start", "index": block.index, "content_block": empty}
        elif change is Change.APPEND:
            yield _delta(block, block.pieces[-1])
        else:
            if block.kind is Kind.REASONING:
                yield _delta(block, "") | {"delta": {"type": "signature_delta", "signature": _SIGNATURE}}
            yield {"type": "content_block_stop", "index": block.index}


def _delta(block: Block, text: str) -> Json:
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _content(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: Block) -> object:
    """A complete call's arguments as the model wrote them, and as much of another's as can be read."""
    if call.is_complete and call.pieces:
        return orjson.Fragment(without_lone_surrogates(call.text))
    with suppress(ValueError):
        if isinstance(arguments := read_json_text(call.text, may_be_cut=True), dict):
            return orjson.Fragment(json.dumps(arguments))
    return {}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
