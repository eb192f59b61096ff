"""Python clients for the gRPC API.

Messages and tools are dicts, as OpenAI's API has them. Replies are the `Reply` messages of inference.proto. Options are
the fields of its `SamplingParams`, and `model`, `cache_salt`, `return_token_ids`, `response_format` and
`structured_outputs`; a chat also takes `tools`, `tool_choice`, `parallel_tool_calls`, `thinking_mode`,
`thinking_token_budget`, `reasoning_effort` and `chat_template_kwargs`. Failures raise `RequestError`.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import grpc

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.inference_pb2_grpc import InferenceStub
from farspan.rpc.auth import bearer_metadata
from farspan.rpc.errors import RequestError
from farspan.rpc.tls import async_channel, blocking_channel
from farspan.services.api import openai_json
from farspan.services.api.deltas import ReplyJoiner
from farspan.services.api.json_fields import Fields, token_ids, typed
from farspan.services.api.response_formats import FORMAT_FIELDS

__all__ = ["AsyncClient", "Client", "RequestError"]

Messages = Sequence[Mapping[str, Any]]
Prompts = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_TEMPLATE_OPTIONS = frozenset(
    {"tools", "tool_choice", "thinking_mode", "reasoning_effort", "chat_template_kwargs", "continue_final_message"}
)
_OPTIONS = frozenset({"model", "cache_salt", "prompt_cache_key", "priority", "return_token_ids"}).union(
    pb.SamplingParams.DESCRIPTOR.fields_by_name, FORMAT_FIELDS
)


class Client:
    """A blocking client, which threads may share. `timeout_s` limits each call, a whole stream included.

    `tls` trusts the usual authorities. `ca_certs`, a PEM file of others to trust, turns it on too.
    """

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        timeout_s: float | None = None,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_certs: str | Path | None = None,
    ) -> None:
        self._channel = blocking_channel(address, tls, ca_certs)
        self._stub = InferenceStub(self._channel)
        self._call_options: dict[str, Any] = {"timeout": timeout_s, "metadata": bearer_metadata(api_key)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def chat(self, messages: Messages, **options: Any) -> pb.Reply:
        """The whole reply, with one entry in `choices` for each choice."""
        return _join(self.chat_stream(messages, **options))

    def chat_stream(self, messages: Messages, **options: Any) -> Generator[pb.Reply, None, None]:
        """The reply's messages as they come. Closing the generator stops the generation."""
        return self._stream(self._stub.Chat, _chat_request(messages, options))

    def generate(self, prompt: Prompts, **options: Any) -> pb.Reply:
        return _join(self.generate_stream(prompt, **options))

    def generate_stream(self, prompt: Prompts, **options: Any) -> Generator[pb.Reply, None, None]:
        return self._stream(self._stub.Generate, _generate_request(prompt, options))

    def tokenize(self, prompt: str | Messages, **options: Any) -> list[int]:
        with _request_errors():
            return self._stub.Tokenize(_tokenize_request(prompt, options), **self._call_options).token_ids[:]

    def detokenize(self, token_ids: Sequence[int]) -> str:
        with _request_errors():
            return self._stub.Detokenize(_detokenize_request(token_ids), **self._call_options).text

    def model_info(self) -> pb.ModelInfo:
        with _request_errors():
            return self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._call_options)

    def _stream(self, method: Any, request: pb.ChatRequest | pb.GenerateRequest) -> Generator[pb.Reply, None, None]:
        call = method(request, **self._call_options)
        try:
            with _request_errors():
                yield from filter(pb.Reply.ListFields, call)  # an empty message is only a keep-alive
        finally:
            call.cancel()


class AsyncClient:
    """`Client` for asyncio. Create it on the loop that uses it."""

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        timeout_s: float | None = None,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_certs: str | Path | None = None,
    ) -> None:
        self._channel = async_channel(address, tls, ca_certs)
        self._stub = InferenceStub(self._channel)
        self._call_options: dict[str, Any] = {"timeout": timeout_s, "metadata": bearer_metadata(api_key)}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def chat(self, messages: Messages, **options: Any) -> pb.Reply:
        return await _join_async(self.chat_stream(messages, **options))

    def chat_stream(self, messages: Messages, **options: Any) -> AsyncGenerator[pb.Reply, None]:
        return self._stream(self._stub.Chat, _chat_request(messages, options))

    async def generate(self, prompt: Prompts, **options: Any) -> pb.Reply:
        return await _join_async(self.generate_stream(prompt, **options))

    def generate_stream(self, prompt: Prompts, **options: Any) -> AsyncGenerator[pb.Reply, None]:
        return self._stream(self._stub.Generate, _generate_request(prompt, options))

    async def tokenize(self, prompt: str | Messages, **options: Any) -> list[int]:
        with _request_errors():
            response = await self._stub.Tokenize(_tokenize_request(prompt, options), **self._call_options)
        return response.token_ids[:]

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        with _request_errors():
            return (await self._stub.Detokenize(_detokenize_request(token_ids), **self._call_options)).text

    async def model_info(self) -> pb.ModelInfo:
        with _request_errors():
            return await self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._call_options)

    async def _stream(
        self, method: Any, request: pb.ChatRequest | pb.GenerateRequest
    ) -> AsyncGenerator[pb.Reply, None]:
        call = method(request, **self._call_options)
        try:
            with _request_errors():
                async for message in call:
                    if message.ListFields():
                        yield message
        finally:
            call.cancel()


@contextmanager
def _request_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise RequestError.from_rpc(error) from None


def _fields(options: dict[str, Any], allowed: frozenset[str], **more: Any) -> Fields:
    if unknown := options.keys() - allowed:
        raise TypeError(f"unknown option {min(unknown)!r}")
    return Fields(
        {name: list(value) if isinstance(value, tuple) else value for name, value in (options | more).items()}
    )


def _chat_request(messages: Messages, options: dict[str, Any]) -> pb.ChatRequest:
    return openai_json.chat_request(
        _fields(
            options, _OPTIONS | _TEMPLATE_OPTIONS | {"parallel_tool_calls", "thinking_token_budget"}, messages=messages
        )
    )


def _generate_request(prompt: Prompts, options: dict[str, Any]) -> pb.GenerateRequest:
    given = prompt if isinstance(prompt, str) else [list(it) if isinstance(it, tuple) else it for it in prompt]
    return openai_json.generate_request(_fields(options, _OPTIONS | {"echo", "add_special_tokens"}, prompt=given))


def _tokenize_request(prompt: str | Messages, options: dict[str, Any]) -> pb.TokenizeRequest:
    if isinstance(prompt, str):
        _fields(options, frozenset())
        return pb.TokenizeRequest(text=typed(prompt, str, "prompt"))
    conversation = openai_json.conversation(_fields(options, _TEMPLATE_OPTIONS, messages=prompt))
    return pb.TokenizeRequest(conversation=conversation)


def _detokenize_request(ids: Sequence[int]) -> pb.DetokenizeRequest:
    return pb.DetokenizeRequest(token_ids=token_ids(list(ids), "token_ids"))


def _join(stream: Iterator[pb.Reply]) -> pb.Reply:
    joiner = ReplyJoiner()
    for message in stream:
        joiner.add(message)
    return joiner.whole()


async def _join_async(stream: AsyncIterator[pb.Reply]) -> pb.Reply:
    joiner = ReplyJoiner()
    async for message in stream:
        joiner.add(message)
    return joiner.whole()
