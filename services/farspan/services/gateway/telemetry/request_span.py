"""A request's span at the gateway, in the terms of OpenTelemetry's conventions for generative AI."""

import secrets
from asyncio import CancelledError
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import grpc

from farspan import tracing
from farspan.common import request_context
from farspan.common.request_context import RequestContext
from farspan.protos.v1.common_pb2 import FinishReason
from farspan.protos.v1.inference_pb2 import Usage
from farspan.services.gateway.requests.batch import Batch
from farspan.services.gateway.requests.generation import Generation

_SESSION_HEADERS = ("x-session-id", "session-id", "x-claude-code-session-id")


def caller_context(headers: Mapping[str, str]) -> RequestContext:
    """The caller's ids, from HTTP headers or gRPC metadata. A request that comes without an id gets one."""
    context = RequestContext.checked(headers.get("x-request-id", ""), headers.get("traceparent", ""))
    return context if context.request_id else replace(context, request_id=secrets.token_hex(16))


def session_id(headers: Mapping[str, str]) -> str:
    """The caller's name for its conversation, or ""."""
    offered = next((headers[name] for name in _SESSION_HEADERS if name in headers), "")
    return RequestContext.checked(offered, "").request_id


class RootSpan:
    def __init__(self, operation: str, span: tracing.Span) -> None:
        self.response_id_prefix = ""  # the protocol's, such as "chatcmpl-"
        self._operation = operation
        self._span = span

    def fail(self, error: Exception) -> None:
        """Mark the span as failed, for an error that is sent to the client without being raised."""
        self._span.fail(tracing.error_type(error))

    @contextmanager
    def track(self, output: Generation | Batch, is_stream: bool) -> Iterator[Generation | Batch]:
        """Enter `output`, and record its settings and usage on the span as it closes."""
        with output:
            try:
                yield output
            finally:
                if self._span.is_recording:
                    first = output.generations[0] if isinstance(output, Batch) else output
                    self._describe(first, output.usage(), is_stream)

    def _describe(self, generation: Generation, usage: Usage, is_stream: bool) -> None:
        header, sampling = generation.header, generation.sampling
        self._span.rename(f"{self._operation} {header.model}")
        self._span.set(
            {
                "gen_ai.request.model": header.model,
                "gen_ai.request.max_tokens": sampling.max_tokens,
                "gen_ai.request.temperature": sampling.temperature,
                "gen_ai.request.top_p": sampling.top_p,
                "gen_ai.request.top_k": sampling.top_k,
                "gen_ai.request.seed": header.seed,
                "gen_ai.request.stream": is_stream,
                "gen_ai.request.choice.count": len(generation.choices),
                "gen_ai.response.id": self.response_id_prefix + header.id,
                "gen_ai.response.model": header.model,
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
                "farspan.failovers": generation.num_failovers,
            }
        )
        if generation.first_token_at is not None:
            self._span.set({"gen_ai.response.time_to_first_chunk": generation.first_token_at - generation.arrived_at})
        if generation.is_over:
            names = [FinishReason.Name(choice.finish_reason) for choice in generation.choices]
            reasons = [name.removeprefix("FINISH_REASON_").lower() for name in names]
            self._span.set({"gen_ai.response.finish_reasons": reasons})
        elif generation.error:
            self._span.fail(generation.error.status.name)
        else:
            self._span.set({"farspan.cancelled": True})


@contextmanager
def root_span(
    operation: str, caller: RequestContext, headers: Mapping[str, str], transport: tracing.Attributes
) -> Iterator[RootSpan]:
    """Open a request's root span, and make the request current for logs and child spans."""
    span = tracing.start_root(operation, caller.traceparent, headers.get("tracestate", ""))
    if span.is_recording:
        own = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "farspan"}
        span.set({**own, **transport, "farspan.request_id": caller.request_id})
        if session := session_id(headers):
            span.set({"gen_ai.conversation.id": session})
    try:
        with request_context.bound(replace(caller, traceparent=span.traceparent)):
            yield RootSpan(operation, span)
    except (CancelledError, ConnectionError, grpc.aio.InternalError):  # the last two: a write found the client gone
        span.set({"farspan.cancelled": True})
        raise
    except Exception as error:
        span.fail(tracing.error_type(error))
        raise
    finally:
        span.end()
