"""Prometheus counters and histograms of this gateway's requests."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric

from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH
from farspan.services.gateway.requests.generation import Generation

_TOKEN_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30)
# A million tokens of prefill on a CPU take many minutes.
_REQUEST_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560)
_LENGTH_BOUNDS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 1_000_000, 2_000_000)

_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "prompt_tokens_cached": "Prompt tokens that were not computed again.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "request_failovers": "Times that a request was resumed after losing its worker.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From a request's arrival to its first token.", _REQUEST_BOUNDS_S),
    "inter_token_latency_seconds": ("Between two steps that gave a stream tokens.", _TOKEN_BOUNDS_S),
    "e2e_request_latency_seconds": ("From a request's arrival to its last token.", _REQUEST_BOUNDS_S),
    "request_queue_time_seconds": ("A request's wait at the worker.", _REQUEST_BOUNDS_S),
    "request_prefill_time_seconds": ("From leaving the queue to the first token.", _REQUEST_BOUNDS_S),
    "request_decode_time_seconds": ("From a request's first token to its last.", _REQUEST_BOUNDS_S),
    "request_time_per_output_token_seconds": ("A request's mean time for each token after the first.", _TOKEN_BOUNDS_S),
    "request_inference_time_seconds": ("From leaving the queue to the last token.", _REQUEST_BOUNDS_S),
    "request_prompt_tokens": ("A prompt's length.", _LENGTH_BOUNDS),
    "request_generation_tokens": ("A choice's length.", _LENGTH_BOUNDS),
    "request_max_num_generation_tokens": ("The length of a request's longest choice.", _LENGTH_BOUNDS),
}


class _Histogram:
    """A histogram that takes a step's values at once. prometheus_client's would take a lock for every token."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, *values: float) -> None:
        bounds, counts = self._bounds, self._counts
        for value in values:
            counts[bisect_left(bounds, value)] += 1
        self.sum += sum(values)

    def buckets(self) -> list[tuple[str, float]]:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._counts), strict=True))


class RequestMetrics:
    """The metrics that the pipeline updates. Use it only on the event loop."""

    def __init__(self) -> None:
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._histograms = {name: _Histogram(bounds) for name, (_, bounds) in _HISTOGRAMS.items()}
        self._finish_reasons = Counter({"stop": 0, "length": 0, "abort": 0})
        self._failures: Counter[str] = Counter()

    def record_step(self, num_tokens: int, gaps_s: list[float]) -> None:
        """Record a worker's step. `gaps_s` has the time since each choice's previous tokens."""
        self._counts["generation_tokens"] += num_tokens
        self._histograms["inter_token_latency_seconds"].observe(*gaps_s)

    def record_first_token(self, generation: Generation, num_cached_tokens: int) -> None:
        """Record a request's prompt and its wait, which a long reply would otherwise hide for minutes."""
        assert generation.first_token_at is not None
        for name in ("prompt_tokens", "prefix_cache_queries"):
            self._counts[name] += generation.num_prompt_tokens
        for name in ("prompt_tokens_cached", "prefix_cache_hits"):
            self._counts[name] += num_cached_tokens
        self._histograms["request_prompt_tokens"].observe(generation.num_prompt_tokens)
        self._histograms["time_to_first_token_seconds"].observe(generation.first_token_at - generation.arrived_at)
        self._histograms["request_queue_time_seconds"].observe(generation.queue_s)
        self._histograms["request_prefill_time_seconds"].observe(generation.prefill_s)

    def record_request(self, generation: Generation) -> None:
        """Record an accepted request that has completed, failed or been cancelled."""
        self._counts["request_failovers"] += generation.num_failovers
        if generation.error and not generation.is_over:
            self._failures[generation.error.status.name] += 1
        else:
            for choice in generation.choices:
                reason = choice.finish_reason
                self._finish_reasons["length" if reason == FINISH_REASON_LENGTH else "stop" if reason else "abort"] += 1
        first_at, last_at = generation.first_token_at, generation.last_token_at
        if first_at is None or last_at is None:
            return
        lengths = [choice.num_sent_tokens for choice in generation.choices]
        self._histograms["request_generation_tokens"].observe(*lengths)
        self._histograms["request_max_num_generation_tokens"].observe(max(lengths))
        if generation.is_over:
            self._histograms["e2e_request_latency_seconds"].observe(last_at - generation.arrived_at)
            self._histograms["request_decode_time_seconds"].observe(last_at - first_at)
            self._histograms["request_inference_time_seconds"].observe(generation.prefill_s + last_at - first_at)
            if (num_gaps := max(lengths) - 1) > 0:
                self._histograms["request_time_per_output_token_seconds"].observe((last_at - first_at) / num_gaps)

    def collect(self, model_name: str, prefix: str = "farspan") -> Iterator[Metric]:
        labels = {"model_name": model_name, "engine": "all"}  # a request may visit several workers

        def counter(name: str, help_text: str, key: list[str], rows: Iterable[tuple[list[str], int]]) -> Metric:
            family = CounterMetricFamily(f"{prefix}:{name}", help_text, labels=[*labels, *key])
            for more, count in rows:
                family.add_metric([*labels.values(), *more], count)
            return family

        for name, help_text in _COUNTERS.items():
            yield counter(name, help_text, [], [([], self._counts[name])])
        reasons = [([reason], count) for reason, count in self._finish_reasons.items()]
        yield counter("request_success", "Choices that ended without an error.", ["finished_reason"], reasons)
        failures = [([status], count) for status, count in self._failures.items()]
        yield counter("request_failure", "Accepted requests that failed.", ["status"], failures)
        for name, (help_text, _) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"{prefix}:{name}", help_text, labels=list(labels))
            family.add_metric(list(labels.values()), self._histograms[name].buckets(), self._histograms[name].sum)
            yield family
