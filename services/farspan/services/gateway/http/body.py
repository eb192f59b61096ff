"""Reads a request's body, and parses it as JSON within the limits."""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpVersion11

from farspan.common import limits
from farspan.common.errors import one_line
from farspan.common.json_text import count_values, without_lone_surrogates
from farspan.rpc.errors import check_limit, invalid, too_large
from farspan.services.api.json_fields import Fields, replace_lone_surrogates
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.http.sending import this_call

Parsed = TypeVar("Parsed")

SMALL_BYTES = 32 << 10  # more JSON than this is counted against the queue, and parsed or written on a thread
HUGE_BYTES = 1 << 20
_PAUSE_S = 0.002


class BodyReader:
    """Large bodies are parsed one at a time, which bounds their memory. Those over 1 MiB have their own thread."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._large_body_thread = ThreadPoolExecutor(1, "large-bodies")
        self._huge_body_thread = ThreadPoolExecutor(1, "huge-bodies")

    async def read(self, http: web.BaseRequest, parse: Callable[[bytes], Parsed]) -> Parsed:
        self._pipeline.require_queue_slot()  # before the body is read
        with self._pipeline.hold_bytes() as hold:
            body = await _read_body(http, hold)
            if len(body) <= SMALL_BYTES:
                return parse(bytes(body))
            thread = self._large_body_thread if len(body) <= HUGE_BYTES else self._huge_body_thread
            return await asyncio.get_running_loop().run_in_executor(thread, _parse_after_a_pause, parse, body)


def _parse_after_a_pause(parse: Callable[[bytes], Parsed], body: bytearray) -> Parsed:
    time.sleep(_PAUSE_S)  # parsers hold the GIL, so the event loop needs a turn between a run of bodies
    return parse(bytes(body))


def parse_json(data: bytes) -> Fields:
    """A body's object. Its strings have no lone surrogates, which protobuf would refuse."""
    check_limit("body", count_values(data), limits.VALUES)
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        return Fields(json.loads(without_lone_surrogates(text if text.isascii() else replace_lone_surrogates(text))))
    except RecursionError:
        raise too_large("body", limits.JSON_DEPTH) from None
    except UnicodeDecodeError as error:
        raise invalid("body", f"is not {error.encoding.upper()}: see byte {error.start}") from None
    except ValueError as error:
        raise invalid("body", f"is not valid JSON: {one_line(error)}") from None


def check_counts(body: Fields, **counted: limits.Limit) -> None:
    """Check the sizes of lists before any conversion, so that a refusal is quick. gRPC checks them while it decodes."""
    for name, limit in counted.items():
        if isinstance(field := body.values.get(name), list | dict):
            check_limit(name, len(field), limit)


def check_inner_counts(body: Fields, name: str, **counted: limits.Limit) -> None:
    """Likewise for the lists within the objects of the list `name`, taken together."""
    items: Any = body.values.get(name)
    for key, limit in counted.items() if isinstance(items, list) else ():
        fields = (item.get(key) for item in items if isinstance(item, dict))
        check_limit(name, sum(len(field) for field in fields if isinstance(field, list)), limit)


async def _read_body(http: web.BaseRequest, hold: Callable[[int], None]) -> bytearray:
    """Read the body, which is counted as it comes. The size limit applies both before and after decompression."""
    check_limit("body", http.content_length or 0, limits.HTTP_BODY)
    if http.headers.get("Expect", "").lower() == "100-continue" and http.version >= HttpVersion11 and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # only now, so that a refusal spares the upload
    body, call = bytearray(), this_call()
    try:
        with call.waiting(http.content.set_exception):
            async for piece in http.content.iter_any():
                check_limit("body", size := len(body) + len(piece), limits.HTTP_BODY)
                call.progress(len(piece))
                if size > SMALL_BYTES:
                    hold(len(piece) if len(body) > SMALL_BYTES else size)
                body += piece
    except (web.RequestPayloadError, HttpProcessingError):
        raise invalid("body", "does not match its Content-Length, Content-Encoding or Transfer-Encoding") from None
    except BaseException:
        body.clear()  # a traceback may keep this frame for as long as the connection lingers
        raise
    return body
