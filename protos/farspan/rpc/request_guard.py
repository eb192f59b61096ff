"""Size-checks and decodes clients' messages. gRPC alone would decode any size, and report a failure as UNKNOWN."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from farspan.common import limits
from farspan.rpc.errors import OnError, RequestError, abort, check_limit, invalid, too_large
from farspan.rpc.uploads import Uploads

PUBLIC_SERVICES = ("farspan.v1.Inference", "farspan.v1.Parser")

# The repeated fields that have a limit, each with its name in errors.
_COUNTED = {
    "farspan.v1.Conversation.messages": ("messages", limits.MESSAGES),
    "farspan.v1.Conversation.tools": ("tools", limits.TOOLS),
    "farspan.v1.Message.parts": ("messages", limits.CONTENT_PARTS),
    "farspan.v1.Message.tool_calls": ("messages", limits.TOOL_CALLS),
}
_TEXTS = {
    **{f"farspan.v1.{it}.text": "prompt" for it in ("GenerateRequest", "Prompt", "TokenizeRequest")},
    **{f"farspan.v1.{it}": "messages" for it in ("Message.content", "Message.reasoning", "ContentPart.text")},
}
_TOO_SHORT_TO_COUNT = 2 * min(limit.maximum for _, limit in _COUNTED.values())  # a field takes two bytes
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_VARINT_BYTES = 10
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


class DecodeRequests(grpc.aio.ServerInterceptor):
    """An interceptor that refuses a message that is damaged, or that has too many fields to decode."""

    def __init__(self, timeout_s: float, on_error: OnError) -> None:
        """`timeout_s` is for the message of a call that takes one."""
        self._uploads = Uploads(timeout_s)
        self._on_error = on_error

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if (handler := await continuation(details)) is None:
            self._on_error(details.method, RequestError(grpc.StatusCode.UNIMPLEMENTED, "there is no such method"))
        if handler is None or handler.request_deserializer is None:
            return handler
        kind = "_".join("stream" if it else "unary" for it in (handler.request_streaming, handler.response_streaming))
        behaviour, message_type = getattr(handler, kind), handler.request_deserializer.__self__

        async def handle(messages: AsyncIterator[bytes], context: Any) -> Any:
            try:
                if handler.request_streaming:
                    decoded = _each(messages, message_type)
                elif (data := await self._uploads.receive(context.read())) is grpc.aio.EOF:
                    raise invalid("request", "is missing: the call was closed with no message")
                else:
                    decoded = await _decode(data, message_type)
                if not inspect.isasyncgenfunction(behaviour):
                    return await behaviour(decoded, context)
                async for response in behaviour(decoded, context):
                    await context.write(response)
            except RequestError as error:
                self._on_error(details.method, error)
                await abort(context, error)

        # Every call is read as a stream, since gRPC would leave one that has no message unanswered.
        new_handler = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return new_handler(handle, response_serializer=handler.response_serializer)


async def _each(messages: AsyncIterator[bytes], message_type: Any) -> AsyncIterator[Any]:
    async for data in messages:
        yield await _decode(data, message_type)


async def _decode(data: bytes, message_type: Any) -> Any:
    is_parse_request = message_type.DESCRIPTOR.name == "ParseRequest"  # it has none of the counted fields
    if len(data) <= (limits.VALUES.maximum if is_parse_request else _TOO_SHORT_TO_COUNT):
        return _decode_now(data, message_type, count=False)
    return await asyncio.to_thread(_decode_now, data, message_type, count=True)


def _decode_now(data: bytes, message_type: Any, count: bool) -> Any:
    try:
        if count:
            _FieldCounter(data).count(message_type.DESCRIPTOR, 0, len(data))
        return message_type.FromString(data)
    except (DecodeError, IndexError):
        problem = "it is damaged, is of another type, or has a string that is not UTF-8"
        raise invalid("request", f"is not a {message_type.DESCRIPTOR.full_name}: {problem}") from None


class _FieldCounter:
    """Counts a serialized message's fields, and raises at the first limit. No public request type is recursive."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._counts: Counter[str] = Counter()
        self._num_values = 0

    def count(self, descriptor: Descriptor, offset: int, end: int) -> None:
        fields = descriptor.fields_by_number
        while offset < end:
            tag, offset = self._varint(offset)
            wire_type, field, num_values = tag & 7, fields.get(tag >> 3), 1
            if wire_type == _VARINT:
                offset = self._varint(offset)[1]
            elif wire_type in (_FIXED32, _FIXED64):
                offset += 4 if wire_type == _FIXED32 else 8
            elif wire_type != _DELIMITED:  # a group, which this walk and the decoder could read differently
                raise DecodeError
            else:
                size, start = self._varint(offset)
                if (offset := start + size) > end:
                    raise DecodeError
                if field and field.message_type:
                    self._count_field(field.full_name)
                    self.count(field.message_type, start, offset)
                elif field and field.full_name in _TEXTS:
                    check_limit(_TEXTS[field.full_name], size, limits.TEXT_BYTES)
                elif field and field.is_packed:
                    most = _MAX_VARINT_BYTES * (limits.VALUES.maximum + 1)
                    num_values = len(self._data[start : min(offset, start + most)].translate(None, _CONTINUATION_BYTES))
            self._num_values += num_values or 1
            if self._num_values > limits.VALUES.maximum:
                raise too_large("request", limits.VALUES)

    def _count_field(self, name: str) -> None:
        if name in _COUNTED:
            self._counts[name] += 1
            param, limit = _COUNTED[name]
            if self._counts[name] > limit.maximum:
                raise too_large(param, limit)

    def _varint(self, offset: int) -> tuple[int, int]:
        """A varint's value, and the offset after it."""
        value = shift = 0
        while (byte := self._data[offset]) >= 0x80:
            value, shift, offset = value | (byte & 0x7F) << shift, shift + 7, offset + 1
            if shift >= 7 * _MAX_VARINT_BYTES:
                raise DecodeError
        return value | byte << shift, offset + 1
