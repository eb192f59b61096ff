"""One client's connection, by HTTP or by gRPC."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

import aiohttp
import grpc
import orjson

from benchmarks.soak.deployment import Deployment
from benchmarks.soak.transcript import Answer, Transcript
from farspan.protos.v1.common_pb2 import FinishReason
from farspan.protos.v1.inference_pb2 import ChoiceDelta
from farspan.protos.v1.inference_pb2_grpc import InferenceStub
from farspan.services.api.json_fields import Fields
from farspan.services.api.openai_json import chat_request

Body = dict[str, Any]

_STATUSES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_STATUSES_OF_EVENTS = {
    ("invalid_request_error", None): grpc.StatusCode.INVALID_ARGUMENT,
    ("invalid_request_error", "context_length_exceeded"): grpc.StatusCode.INVALID_ARGUMENT,
    ("server_error", None): grpc.StatusCode.UNAVAILABLE,
}
_CHANNEL_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A small window that does not grow, so that a slow reader holds the gateway's writes up.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1024),
)


class Api(Protocol):
    name: str

    def __init__(self, deployment: Deployment) -> None: ...

    def send(self, body: Body, transcript: Transcript, timeout_s: float | None) -> AsyncGenerator[None, None]:
        """Yields after each message. Closing it cancels the request."""

    async def aclose(self) -> None: ...


class Grpc:
    name = "gRPC"

    def __init__(self, deployment: Deployment) -> None:
        self._channel = grpc.aio.insecure_channel(deployment.grpc_address, _CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    async def send(self, body: Body, transcript: Transcript, timeout_s: float | None) -> AsyncGenerator[None, None]:
        call = self._stub.Chat(chat_request(Fields(body | {"logprobs": 0})), timeout=timeout_s, wait_for_ready=True)
        try:
            async for reply in call:
                if reply.id:
                    transcript.accept()
                for delta in reply.choices:
                    transcript.add(delta.index, _piece_of_delta(delta))
                if reply.HasField("usage"):
                    transcript.complete(reply.usage.completion_tokens, reply.usage.cached_tokens)
                yield
        except grpc.aio.AioRpcError as error:
            # The status trails the last message, so a deadline or a lost connection may fall between them.
            if not transcript.is_complete or error.code().name not in ("DEADLINE_EXCEEDED", "UNAVAILABLE"):
                transcript.fail(error.code(), error.details() or "")
        finally:
            call.cancel()

    async def aclose(self) -> None:
        await self._channel.close()


class Http:
    name = "HTTP"

    def __init__(self, deployment: Deployment) -> None:
        self._session = aiohttp.ClientSession(deployment.http_url)

    async def send(self, body: Body, transcript: Transcript, timeout_s: float | None) -> AsyncGenerator[None, None]:
        body = {"stream": True, "logprobs": True} | body
        data = orjson.dumps(body | ({"stream_options": {"include_usage": True}} if body["stream"] else {}))
        timeout = aiohttp.ClientTimeout(timeout_s)
        try:
            async with self._session.post("/v1/chat/completions", data=data, timeout=timeout) as response:
                if response.status != 200:
                    status = _STATUSES.get(response.status, grpc.StatusCode.INTERNAL)
                    transcript.fail(status, (await response.json())["error"]["message"])
                    return
                if body["stream"]:
                    async for _ in _follow_events(response.content, transcript):
                        yield
                else:
                    _note(await response.json(), transcript)
        except TimeoutError:
            if not transcript.has_ended:
                transcript.fail(grpc.StatusCode.DEADLINE_EXCEEDED, "the client's time is up")
        except aiohttp.ClientError as error:
            transcript.lose_connection(repr(error))

    async def aclose(self) -> None:
        await self._session.close()


async def _follow_events(lines: aiohttp.StreamReader, transcript: Transcript) -> AsyncGenerator[None, None]:
    is_done = False
    async for line in lines:
        if line.startswith(b"data: "):
            transcript.require(not is_done, "an event came after [DONE]")
            if not (is_done := line == b"data: [DONE]\n"):
                _note(orjson.loads(line[6:]), transcript)
            yield
    transcript.require(is_done, "its stream had no [DONE]")


def _note(body: Body, transcript: Transcript) -> None:
    if error := body.get("error"):
        status = _STATUSES_OF_EVENTS.get((error["type"], error["code"]), grpc.StatusCode.INTERNAL)
        transcript.fail(status, error["message"])
        return
    if not transcript.is_accepted:  # only now: a slow start is answered with 200 and keep-alives, whatever follows
        transcript.accept()
    for choice in body["choices"]:
        transcript.add(choice["index"], _piece_of_choice(choice))
    if usage := body.get("usage"):
        transcript.complete(usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


def _piece_of_choice(choice: Body) -> Answer:
    message = choice.get("delta") or choice["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return Answer(
        choice.get("token_ids", []),
        [entry["logprob"] for entry in choice["logprobs"]["content"]] if choice["logprobs"] else [],
        message.get("reasoning", ""),
        message["content"] or "",
        "".join(function.get("name", "") + function["arguments"] for function in functions),
        choice["finish_reason"] or "",
    )


def _piece_of_delta(delta: ChoiceDelta) -> Answer:
    return Answer(
        delta.token_ids[:],
        [entry.logprob for entry in delta.logprobs],
        delta.reasoning,
        delta.content,
        "".join(call.name + call.arguments_json for call in delta.tool_calls),
        FinishReason.Name(delta.finish_reason).removeprefix("FINISH_REASON_").lower() if delta.finish_reason else "",
    )
