"""The error of one request, and its mapping to and from a gRPC status."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn, Self
from urllib.parse import quote, unquote

import grpc

from farspan.common.limits import Limit, OverLimit
from farspan.common.request_context import RequestContext, bound
from farspan.protos.v1 import common_pb2

logger = logging.getLogger(__name__)

TOO_LARGE = "request_too_large"  # the reason that tells a request past a limit from a server that is full

_PARAM_KEY = "farspan-param"
_REASON_KEY = "farspan-reason"
# A status travels in HTTP/2 headers, percent-encoded, and clients refuse more than 8 KiB of those.
_MAX_MESSAGE_BYTES = 1500
_MAX_PARAM_CHARS = 200
_STATUS_BY_NUMBER = {status.value[0]: status for status in grpc.StatusCode}


class RequestError(Exception):
    """The failure of one request. `param` names the field at fault; `reason` is a code that programs can match."""

    def __init__(self, status: grpc.StatusCode, message: str, param: str | None = None, reason: str | None = None):
        self.message = message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        super().__init__(self.message)
        self.status = status
        self.param = param and param[:_MAX_PARAM_CHARS].encode(errors="replace").decode()
        self.reason = reason

    @classmethod
    def from_rpc(cls, error: grpc.RpcError) -> Self:
        call: Any = error  # both the blocking and the asyncio errors have these methods
        metadata = {key: value for key, value in call.trailing_metadata() or ()}  # noqa: C416
        param = metadata.get(_PARAM_KEY)
        return cls(call.code(), call.details() or "", param and unquote(param), metadata.get(_REASON_KEY))

    @classmethod
    def from_failure(cls, failure: common_pb2.Failure) -> Self:
        return cls(_STATUS_BY_NUMBER.get(failure.code, grpc.StatusCode.INTERNAL), failure.message)

    def renamed(self, names: Mapping[str, str]) -> "RequestError":
        """The same error about the caller's own field. The longest of `names` that begins the field's path counts."""
        path = self.param or ""
        ends = [len(path), *(end for end in reversed(range(len(path))) if path[end] in ".[")]
        if (end := next((end for end in ends if path[:end] in names), None)) is None:
            return self
        param = names[path[:end]] + path[end:]
        message = param + self.message.removeprefix(path) if self.message.startswith(path) else self.message
        return RequestError(self.status, message, param, self.reason)


OnError = Callable[[str, RequestError], None]
"""Is told of a call that ends in an error. It takes the gRPC method's path, which may be one that a client made up."""


def invalid(param: str, problem: str) -> RequestError:
    """The error for a bad field, worded as `invalid("top_p", "must be at most 1")`."""
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{param} {problem}", param)


def too_large(param: str, limit: Limit | str) -> RequestError:
    """The error for a field that is past a stated limit. A string is the problem, in full, as `invalid` takes it."""
    problem = OverLimit(limit) if isinstance(limit, Limit) else limit
    return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{param} {problem}", param, TOO_LARGE)


def check_limit(param: str, count: int, limit: Limit) -> None:
    if count > limit.maximum:
        raise too_large(param, limit)


def refusal(param: str, error: Exception, opening: str = "") -> RequestError:
    """The error for a field that other code has refused, in words that follow the field's name."""
    return (too_large if isinstance(error, OverLimit) else invalid)(param, f"{opening}{error}")


def failure(status: grpc.StatusCode, message: str) -> common_pb2.Failure:
    """The failure of one item on a multiplexed stream."""
    return common_pb2.Failure(code=status.value[0], message=message)


async def abort(context: "grpc.aio.ServicerContext[Any, Any]", error: RequestError) -> NoReturn:
    pairs = ((_PARAM_KEY, error.param and quote(error.param, safe="[]")), (_REASON_KEY, error.reason))
    try:
        await context.abort(error.status, error.message, tuple((key, value) for key, value in pairs if value))
    except grpc.aio.AbortError as aborted:
        if task := asyncio.current_task():
            task.add_done_callback(partial(_clear_traceback, aborted))
        raise


def _clear_traceback(aborted: BaseException, task: object) -> None:
    """Breaks a reference cycle: gRPC keeps this error, whose traceback keeps the handler's frames and request."""
    aborted.__traceback__ = aborted.__context__ = None


@asynccontextmanager
async def report_errors(
    context: "grpc.aio.ServicerContext[Any, Any]", on_error: Callable[[RequestError], None] = lambda error: None
) -> AsyncIterator[None]:
    """Wraps a handler's body: a RequestError becomes its status, and anything else is logged and becomes INTERNAL.

    Inside, the request that the caller's metadata names is current, for spans and logs.
    """
    request = RequestContext.from_metadata(context.invocation_metadata())
    try:
        with bound(request):
            yield
    except RequestError as error:
        with bound(request):
            on_error(error)
        await abort(context, error)
    except (grpc.aio.AbortError, grpc.aio.InternalError):
        raise  # the call is already over
    except Exception:
        internal = RequestError(grpc.StatusCode.INTERNAL, "internal error; the server's log has the details")
        with bound(request):
            logger.exception("a call failed")
            on_error(internal)
        await context.abort(internal.status, internal.message)
