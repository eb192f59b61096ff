"""Requests as bytes, and what becomes of them, with none of the Python client's checks in between."""

import json
from dataclasses import dataclass

import grpc

from farspan.rpc.errors import RequestError

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@dataclass
class Outcome:
    status: int | str  # HTTP's number, or gRPC's name
    message: str = ""
    param: str | None = None
    code: str | None = None


async def post(session, path, body, **options):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    async with session.post(path, data=_whole(data), headers={"Content-Length": str(len(data))}, **options) as response:
        text = await response.text()
    if response.status == 200:
        return Outcome(200, text)
    error = json.loads(text)["error"]
    return Outcome(response.status, error["message"], error.get("param"), error.get("code"))


async def _whole(data):
    yield data  # aiohttp warns of large bodies that are given as bytes


async def call(channel, method, *messages, service="Inference", metadata=None):
    """The outcome, and the responses as bytes."""
    encoded = [it if isinstance(it, bytes) else it.SerializeToString() for it in messages]
    begin, sent = (channel.unary_stream, encoded[0]) if len(encoded) == 1 else (channel.stream_stream, iter(encoded))
    stream = begin(f"/farspan.v1.{service}/{method}")(sent, metadata=metadata, timeout=120)
    responses = []
    try:
        async for response in stream:
            responses.append(response)
    except grpc.RpcError as error:
        failure = RequestError.from_rpc(error)
        if len(encoded) > 1 and failure.message == "Internal error from Core":  # the client library's own words
            return Outcome("ENDED_WHILE_SENDING"), responses
        return Outcome(failure.status.name, failure.message, failure.param, failure.reason), responses
    return Outcome("OK"), responses


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    """A length-delimited protobuf field."""
    return varint(number << 3 | 2) + varint(len(payload)) + payload
