"""`farspan run-batch`: answers a file of requests through the HTTP API of a private server."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import orjson

from farspan.common import limits
from farspan.common.errors import StartupError
from farspan.rpc.errors import RequestError, too_large
from farspan.services.offline.batch_input import BadLine, BatchRequest, read_batch
from farspan.services.offline.batch_output import BatchOutput
from farspan.services.offline.concurrency import as_completed
from farspan.services.offline.server import HttpReply, PrivateServer, ServerLost

Json = dict[str, Any]


def run_batch(
    input_path: Path,
    output_path: Path,
    model: str,
    start_server: Callable[[], AbstractContextManager[PrivateServer]],
    max_concurrency: int,
) -> int:
    """Answers the requests that the output does not yet answer, and returns how many lines failed.

    Both files are checked before the server starts. Raises `StartupError`.
    """
    with suppress(OSError):
        if input_path.samefile(output_path):
            raise StartupError(f"the output, {output_path}, is the input file; name another")
    entries = read_batch(input_path)
    num_failed = 0

    def record(index: int, response: Json | None, code: str | None = None, problem: str | None = None) -> None:
        nonlocal num_failed
        message = f"line {entries[index].line}: {problem}"
        output.add(index, response, {"code": code, "message": message} if code else None)
        if code:
            num_failed += 1
            print(f"farspan: {input_path}, {message}", file=sys.stderr)

    with BatchOutput(output_path, entries, _model_identity(model)) as output:
        waiting: list[tuple[int, BatchRequest]] = []
        if num_kept := sum(map(output.has_result, range(len(entries)))):
            print(f"Resuming: {output_path} has {num_kept} of {len(entries)} results.", file=sys.stderr)
        for index, entry in enumerate(entries):
            if isinstance(entry, BadLine):
                record(index, None, "invalid_request", entry.problem)
            elif not output.has_result(index):
                waiting.append((index, entry))
        if waiting:
            with (
                start_server() as server,
                closing(
                    as_completed(lambda at: _answer(server, waiting[at][1]), len(waiting), max_concurrency, True)
                ) as results,
            ):
                for at, result in results:
                    if isinstance(result, ServerLost):
                        raise StartupError(f"{result}. Run the same command again to resume")
                    if isinstance(result, RequestError):
                        record(waiting[at][0], None, result.reason or "server_error", result.message)
                    elif isinstance(result, Exception):
                        raise result
                    else:
                        record(waiting[at][0], *_outcome(result))
        output.finish()
    print(f"{len(entries) - num_failed} succeeded and {num_failed} failed: {output_path}", file=sys.stderr)
    return num_failed


def _model_identity(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _answer(server: PrivateServer, request: BatchRequest) -> HttpReply:
    return server.with_retries(partial(_send, server, request))


def _send(server: PrivateServer, request: BatchRequest) -> HttpReply:
    """The server's reply. One that is worth another try raises `RequestError`."""
    if len(request.body) > limits.HTTP_BODY.maximum:  # the server would close the connection in mid-upload
        raise too_large("body", limits.HTTP_BODY)
    reply = server.http("POST", request.url, request.body)
    if reply.status == 429:
        raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full", reason="queue_full")
    if reply.status == 503:
        raise RequestError(grpc.StatusCode.UNAVAILABLE, orjson.loads(reply.body)["error"]["message"])
    return reply


def _outcome(reply: HttpReply) -> tuple[Json, str | None, str | None]:
    """A result's `response`, and its error's code and message if it failed."""
    response = {"status_code": reply.status, "request_id": reply.request_id, "body": orjson.Fragment(reply.body)}
    if reply.status == 200:
        return response, None, None
    error = orjson.loads(reply.body)["error"]
    return response, error.get("code") or error["type"], error["message"]
