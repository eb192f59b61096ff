"""The interface between the HTTP server and a protocol, such as Chat Completions, Responses or Messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import orjson

from farspan.protos.v1.inference_pb2 import ChatRequest, GenerateRequest, Reply
from farspan.rpc.errors import RequestError

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Accepted:
    """What is known of a request once the pipeline has accepted it."""

    header: Reply
    num_prompt_tokens: int  # of its first prompt
    max_model_len: int


class ReplyEncoder(Protocol):
    """Writes one reply in its protocol. After `start` comes `whole`, or else the events of a stream."""

    id_prefix: str  # what the reply's id has before the request's

    def start(self, accepted: Accepted) -> bytes:
        """A stream's first events."""

    def add(self, reply: Reply) -> bytes:
        """The events for one of the pipeline's messages. The one that has usage ends the stream."""

    def keep_alive(self) -> bytes:
        """Events for a silent stream. Before `start` they may be empty, which holds the response's status back."""

    def fail(self, error: RequestError) -> bytes:
        """The events that end a stream with an error."""

    def whole(self, reply: Reply) -> Json: ...


@dataclass(frozen=True, slots=True)
class Completion:
    """A body, translated."""

    request: ChatRequest | GenerateRequest
    encoder: ReplyEncoder
    is_stream: bool
    field_names: Mapping[str, str] = field(default_factory=dict)  # the body's, by the request's, for errors


def typed_event(body: Json) -> bytes:
    """A server-sent event that is named after its body's type."""
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), orjson.dumps(body))
