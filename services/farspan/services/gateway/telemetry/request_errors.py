"""Counts and logs the requests that are answered with an error.

An error's message may quote the request, and its `param` may be a key that the client made up. So every word here comes
from a fixed set, which also bounds the number of series.
"""

import asyncio
import logging
import re
from collections import Counter
from typing import NamedTuple

import grpc
from prometheus_client.metrics_core import CounterMetricFamily, Metric

from farspan.common import request_context
from farspan.common.request_context import RequestContext
from farspan.protos.v1 import inference_pb2
from farspan.rpc.errors import RequestError

logger = logging.getLogger(__name__)

OTHER_ROUTE = "other"
MAX_LINES = 60  # of one kind, in each window
_WINDOW_S = 60.0

# For an error with no `reason`.
_CAUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid_request",
    grpc.StatusCode.UNAUTHENTICATED: "invalid_api_key",
    grpc.StatusCode.UNIMPLEMENTED: "wrong_method",
    grpc.StatusCode.DEADLINE_EXCEEDED: "timeout",
}
_HTTP_FIELDS = (
    "body input instructions max_completion_tokens max_output_tokens output_config previous_response_id prompt "
    "reasoning_effort request stop_sequences stream stream_options structured_outputs system thinking"
)
_FIELDS = frozenset(_HTTP_FIELDS.split()).union(
    *(message.fields_by_name for message in inference_pb2.DESCRIPTOR.message_types_by_name.values())
)


class _Kind(NamedTuple):
    route: str
    status: str
    cause: str


class RequestErrors:
    """Use it only on the event loop."""

    def __init__(self) -> None:
        self._counts: Counter[_Kind] = Counter()
        self._in_window: Counter[tuple[int, _Kind]] = Counter()  # by log level and kind
        self._window: asyncio.TimerHandle | None = None

    def record(self, route: str, status: str, error: RequestError) -> None:
        """`route` is one of the server's own or `OTHER_ROUTE`, and `status` is in its protocol's terms."""
        kind = _Kind(route, status, error.reason or _CAUSES.get(error.status, error.status.name.lower()))
        self._counts[kind] += 1
        is_ours = kind.cause == "queue_full" or error.status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL)
        level = logging.WARNING if is_ours else logging.INFO
        self._window = self._window or asyncio.get_running_loop().call_later(_WINDOW_S, self.flush)
        self._in_window[level, kind] += 1
        if self._in_window[level, kind] <= MAX_LINES:
            field = re.split(r"[.\[]", error.param or "", maxsplit=1)[0]
            param = field if field in _FIELDS else None
            fields = kind._asdict() | {"param": param}
            logger.log(level, "refused %s: %s %s%s", *kind, f" in {param}" if param else "", extra={"fields": fields})

    def flush(self) -> None:
        """End the window, with a line for each kind that had more errors than were logged."""
        if self._window:
            self._window.cancel()
        for (level, kind), count in self._in_window.items():
            if (more := count - MAX_LINES) > 0:
                fields = kind._asdict() | {"count": more}
                with request_context.bound(RequestContext()):  # the timer inherits the first request's
                    logger.log(level, "refused %s: %s %s, %d more times", *kind, more, extra={"fields": fields})
        self._in_window.clear()
        self._window = None

    def collect(self, model_name: str) -> Metric:
        labels = ["model_name", "engine", *_Kind._fields]
        family = CounterMetricFamily("farspan:request_errors", "Requests answered with an error.", labels=labels)
        for kind, count in self._counts.items():
            family.add_metric([model_name, "all", *kind], count)
        return family
