"""Writes responses, with a deadline for the client to read them."""

import asyncio
from contextlib import AbstractContextManager

from aiohttp import web

from farspan.services.gateway.core.calls import Call, current_call

_PIECE_BYTES = 256 << 10
_MAX_POLL_S = 0.05


def this_call() -> Call:
    call = current_call.get()
    assert call is not None
    return call


async def write(http: web.BaseRequest, response: web.StreamResponse, data: bytes) -> None:
    for start in range(0, len(data), _PIECE_BYTES):
        with _waiting(http):
            await response.write(data[start : start + _PIECE_BYTES])


async def finish(http: web.BaseRequest, response: web.StreamResponse, data: bytes) -> None:
    """End a response with `data`, and wait until the kernel has all of it, so that it outlives the process."""
    last = max(0, len(data) - _PIECE_BYTES)
    await response.prepare(http)
    for start in range(0, last, _PIECE_BYTES):
        await write(http, response, data[start : min(last, start + _PIECE_BYTES)])
        await asyncio.sleep(0)  # a fast reader never makes a write wait
    with _waiting(http):
        await response.write_eof(data[last:])
        delay_s = 0.0
        while http.transport and not http.transport.is_closing() and http.transport.get_write_buffer_size():
            await asyncio.sleep(delay_s)
            delay_s = min(_MAX_POLL_S, 2 * delay_s + 1e-4)


def _waiting(http: web.BaseRequest) -> AbstractContextManager[None]:
    return this_call().waiting(lambda error: http.transport.abort() if http.transport else None)
