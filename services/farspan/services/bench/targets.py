"""Clients for the servers to benchmark: Farspan's gRPC API, and any OpenAI-compatible one."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol

import aiohttp
import grpc
import orjson

from farspan.common.errors import one_line
from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH
from farspan.rpc.auth import bearer_metadata
from farspan.rpc.tls import client_context
from farspan.services.bench.results import RequestResult
from farspan.services.client import AsyncClient, RequestError

Prompt = str | list[int] | list[dict[str, str]]  # text, token ids or messages

_SAFE_VOCAB_SIZE = 30_000  # for a server that does not tell its own


class BenchError(Exception):
    """The failure of a run or of one of its requests. The message is one line."""


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    vocab_size: int
    max_model_len: int | None


class Target(Protocol):
    async def find_model(self, name: str | None) -> ServedModel: ...

    async def send(self, prompt: Prompt, options: dict[str, Any]) -> RequestResult: ...

    async def aclose(self) -> None: ...


def open_target(url: str, api_key: str | None = None, ca_certs: str | None = None) -> Target:
    scheme, _, rest = url.partition("://")
    if ca_certs and scheme in ("grpc", "http"):
        raise BenchError(f"--ssl-ca-certs is for TLS, so --base-url must begin with {scheme}s://")
    if scheme in ("grpc", "grpcs"):
        return GrpcTarget(AsyncClient(rest.rstrip("/"), api_key=api_key, tls=scheme == "grpcs", ca_certs=ca_certs))
    if scheme in ("http", "https"):
        return OpenAITarget(url.rstrip("/").removesuffix("/v1") + "/v1", api_key, ca_certs)
    raise BenchError(f"--base-url must begin with grpc://, grpcs://, http:// or https://, not {url!r}")


class GrpcTarget:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._num_added_tokens: int | None = None

    async def find_model(self, name: str | None) -> ServedModel:
        try:
            info = await self._client.model_info()
        except RequestError as error:
            is_refusal = error.status == grpc.StatusCode.UNAUTHENTICATED
            raise BenchError(error.message if is_refusal else f"no server is ready: {error}") from None
        return ServedModel(name or info.name, info.vocab_size, info.max_model_len)

    async def count_tokens(self, text: str) -> int:
        """The tokens in `text`, without those that the tokenizer adds to every text."""
        try:
            if self._num_added_tokens is None:
                self._num_added_tokens = len(await self._client.tokenize("a")) - 1
            return len(await self._client.tokenize(text)) - self._num_added_tokens
        except RequestError as error:
            raise BenchError(f"the server did not count a text's tokens, so give --tokenizer: {error}") from None

    async def send(self, prompt: Prompt, options: dict[str, Any]) -> RequestResult:
        stream: Any = self._client.chat_stream if _is_chat(prompt) else self._client.generate_stream
        start, arrivals, pieces, is_cut_off = perf_counter(), [], [], False
        try:
            async for message in stream(prompt, **options):
                for delta in message.choices:
                    arrivals.append(perf_counter() - start)
                    pieces.append(delta.content)
                    is_cut_off = delta.finish_reason == FINISH_REASON_LENGTH
        except RequestError as error:
            raise BenchError(error.message) from None
        usage = message.usage
        counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        drafts = usage.draft_tokens, usage.accepted_draft_tokens
        return RequestResult("".join(pieces), is_cut_off, arrivals[0], arrivals[-1], *counts, *drafts)

    async def aclose(self) -> None:
        await self._client.close()


class OpenAITarget:
    def __init__(self, base_url: str, api_key: str | None, ca_certs: str | None) -> None:
        self._base_url = base_url
        self._session = aiohttp.ClientSession(
            # llama.cpp's server closes a connection after a stream, racing the next request on it.
            connector=aiohttp.TCPConnector(
                limit=0, force_close=True, ssl=client_context(ca_certs) if ca_certs else True
            ),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=3600),
            read_bufsize=1 << 24,  # the longest line: some servers echo the prompt
            headers={"Content-Type": "application/json", **dict(bearer_metadata(api_key))},
        )

    async def find_model(self, name: str | None) -> ServedModel:
        try:
            async with self._session.get(f"{self._base_url}/models") as response:
                await _require_success(response)
                cards = orjson.loads(await response.read())["data"]
            card = next((card for card in cards if card["id"] == name), cards[0])
            vocab_size = card.get("vocab_size") or (card.get("meta") or {}).get("n_vocab") or _SAFE_VOCAB_SIZE
            return ServedModel(name or card["id"], vocab_size, card.get("max_model_len"))
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            raise BenchError(f"no model list at {self._base_url}/models: {one_line(error)}") from None

    async def send(self, prompt: Prompt, options: dict[str, Any]) -> RequestResult:
        route, key = ("chat/completions", "messages") if _is_chat(prompt) else ("completions", "prompt")
        body = orjson.dumps({key: prompt, "stream": True, "stream_options": {"include_usage": True}, **options})
        start = perf_counter()
        try:
            async with self._session.post(f"{self._base_url}/{route}", data=body) as response:
                await _require_success(response)
                return await _read_events(response, start)
        except aiohttp.ClientError as error:
            raise BenchError(one_line(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BenchError(f"the stream is not in OpenAI's format: {one_line(error)}") from None

    async def aclose(self) -> None:
        await self._session.close()


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt[0], dict)


async def _read_events(response: aiohttp.ClientResponse, start: float) -> RequestResult:
    arrivals, pieces, usage, finish_reason = [], [], None, None
    async for line in response.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        chunk = orjson.loads(line[5:])
        if chunk.get("error"):
            raise BenchError(f"the stream failed: {chunk['error']}")
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            finish_reason = choice.get("finish_reason") or finish_reason
            # A chat opens with the role alone, which may be sent before any token exists.
            if finish_reason or {key for key, value in delta.items() if value} != {"role"}:
                arrivals.append(perf_counter() - start)
                pieces.append(choice.get("text") or delta.get("content") or "")
        usage = chunk.get("usage") or usage
    if not arrivals or not usage:
        raise BenchError("the stream ended without tokens or without usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    details = usage.get("completion_tokens_details") or {}
    accepted, rejected = (details.get(f"{fate}_prediction_tokens") or 0 for fate in ("accepted", "rejected"))
    counts = usage["prompt_tokens"], cached, usage["completion_tokens"], accepted + rejected, accepted
    return RequestResult("".join(pieces), finish_reason == "length", arrivals[0], arrivals[-1], *counts)


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = " ".join((await response.text(errors="replace")).split())
        raise BenchError(f"HTTP {response.status} from {response.url}: {text[:300]}")
