"""The HTTP client of `farspan chat --url`, with the part of `Client`'s interface that a chat uses."""

import base64
import json
import ssl
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import grpc

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH
from farspan.rpc.errors import RequestError

Json = dict[str, Any]

_CONNECT_TIMEOUT_S = 10.0


class HttpChatClient:
    """A client of OpenAI's chat API at `url`, which may end with /v1 or not. Failures raise `RequestError`."""

    def __init__(self, url: str, api_key: str | None = None, ca_certs: str | None = None) -> None:
        self._url, self._ca_certs = urlsplit(url), ca_certs
        self._root = self._url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._model = ""

    def close(self) -> None:
        """Does nothing, since each request has its own connection."""

    def model_info(self) -> pb.ModelInfo:
        with self._exchange("/models") as response:
            self._model = json.load(response)["data"][0]["id"]
            return pb.ModelInfo(name=self._model)

    def chat_stream(self, messages: Sequence[Json], **options: Any) -> Generator[pb.Reply, None, None]:
        body = {"model": self._model, "messages": [*map(_with_data_urls, messages)], "stream": True}
        body |= {name: value for name, value in options.items() if value is not None}
        with self._exchange("/chat/completions", json.dumps(body).encode()) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                if "error" in (chunk := json.loads(data)):
                    raise RequestError(grpc.StatusCode.UNKNOWN, chunk["error"]["message"])
                yield _reply(chunk)
            raise ConnectionError("the reply was cut off")

    @contextmanager
    def _exchange(self, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        try:
            with closing(self._connect()) as connection:
                connection.request("POST" if body else "GET", self._root + route, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise _refusal(response)
                    yield response
        except BrokenPipeError:
            raise RequestError(grpc.StatusCode.UNKNOWN, "the server closed the connection during the request") from None
        except OSError as error:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, error.strerror or str(error)) from None
        except (HTTPException, ValueError, LookupError, TypeError):
            message = "its answer is not that of OpenAI's HTTP API; for the gRPC port, use grpc://"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, message) from None

    def _connect(self) -> HTTPConnection:
        connection = HTTPConnection(self._url.netloc, timeout=_CONNECT_TIMEOUT_S)
        if self._url.scheme == "https":
            try:
                context = ssl.create_default_context(cafile=self._ca_certs)
            except OSError as error:
                raise RequestError(grpc.StatusCode.UNKNOWN, f"cannot read {self._ca_certs}: {error.strerror}") from None
            connection = HTTPSConnection(self._url.netloc, timeout=_CONNECT_TIMEOUT_S, context=context)
        connection.connect()
        connection.sock.settimeout(None)  # a long prompt takes minutes
        return connection


def _refusal(response: HTTPResponse) -> RequestError:
    status = grpc.StatusCode.UNAVAILABLE if response.status == 503 else grpc.StatusCode.UNKNOWN
    try:
        return RequestError(status, str(json.load(response)["error"]["message"]))
    except (ValueError, LookupError, TypeError):
        return RequestError(status, f"the server answered {response.status} {response.reason}")


def _reply(chunk: Json) -> pb.Reply:
    reply = pb.Reply()
    for choice in chunk["choices"]:
        delta = choice["delta"]
        reasoning = delta.get("reasoning") or delta.get("reasoning_content")
        added = reply.choices.add(content=delta.get("content"), reasoning=reasoning)
        if choice.get("finish_reason") == "length":
            added.finish_reason = FINISH_REASON_LENGTH
    return reply


def _with_data_urls(message: Json) -> Json:
    """The message with each attached file as a `data:` URL. The server tells a file's format from its bytes."""

    def convert(part: Json) -> Json:
        if "data" not in part:
            return part
        key, data = f"{part['type']}_url", base64.b64encode(part["data"]).decode()
        return {"type": key, key: {"url": f"data:application/octet-stream;base64,{data}"}}

    content = message["content"]
    return message if isinstance(content, str) else message | {"content": [*map(convert, content)]}
