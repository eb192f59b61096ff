"""A request's spans on a worker: queue, prefill and decode."""

import time

from farspan import tracing
from farspan.model_worker.engine.request import Output

_ERROR_CODES = {
    "failed": "INTERNAL",
    "lost": "RESOURCE_EXHAUSTED",
    "refused": "INVALID_ARGUMENT",
    "stuck": "INVALID_ARGUMENT",
}


class RequestSpans:
    """A request's spans. Queue and prefill are recorded at the first token, so they survive a later crash."""

    def __init__(self, traceparent: str, incarnation: str, num_prompt_tokens: int, num_resumed_tokens: int) -> None:
        self._traceparent = traceparent
        self._worker = {"farspan.worker.incarnation": incarnation}
        self._input = {"farspan.prompt_tokens": num_prompt_tokens, "farspan.resumed_tokens": num_resumed_tokens}
        self._arrived_ns = time.time_ns()
        self._decode: tracing.Span | None = None

    def first_output(self, output: Output) -> None:
        if (timings := output.timings) is None or not timings.first_token_ns:
            return
        parent, cached = self._traceparent, {"farspan.cached_tokens": output.num_cached_tokens}
        if (num_missed := output.num_matched_tokens - output.num_cached_tokens) > 0:
            cached["farspan.tokens_without_snapshot"] = num_missed
        tracing.record("queue", parent, self._arrived_ns, timings.scheduled_ns, self._worker)
        tracing.record("prefill", parent, timings.scheduled_ns, timings.first_token_ns, self._input | cached)
        self._decode = tracing.start("decode", parent, self._worker, timings.first_token_ns)

    def end(self, ending: str, num_tokens: int, last: Output | None) -> None:
        """A request that ends before its first token has one span, prefill, for all of its stay."""
        span = self._decode or tracing.start("prefill", self._traceparent, self._input, self._arrived_ns)
        attributes: dict[str, str | int] = {"farspan.ending": ending, "farspan.output_tokens": num_tokens}
        if last and last.num_preemptions:
            attributes["farspan.preemptions"] = last.num_preemptions
        if last and last.num_draft_tokens:
            attributes["farspan.draft_tokens"] = last.num_draft_tokens
            attributes["farspan.accepted_draft_tokens"] = last.num_accepted_tokens
        span.set(attributes)
        if ending in _ERROR_CODES:
            span.fail(_ERROR_CODES[ending])
        span.end()
