"""What a run measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Timing:
    """One request. Times are from when it was sent."""

    first_token_s: float
    last_token_s: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    draft_tokens: int
    accepted_draft_tokens: int


@dataclass(frozen=True, slots=True)
class Percentiles:
    mean: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True, slots=True)
class BenchResult:
    """Counts and rates cover the completed requests. Rates are over the whole run's wall time."""

    model: str
    completed: int
    errors: list[str]  # one for each failed request
    duration_s: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    draft_tokens: int  # proposed by speculation, if the server tells
    accepted_draft_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    ttft_ms: Percentiles | None  # time to the first token
    tpot_ms: Percentiles | None  # a request's mean time for each later token; None if replies have one token
    latency_ms: Percentiles | None


def summarize(model: str, timings: Sequence[Timing], errors: list[str], duration_s: float) -> BenchResult:
    input_tokens = sum(timing.input_tokens for timing in timings)
    output_tokens = sum(timing.output_tokens for timing in timings)
    per_token_s = [(t.last_token_s - t.first_token_s) / (t.output_tokens - 1) for t in timings if t.output_tokens > 1]
    return BenchResult(
        model=model,
        completed=len(timings),
        errors=errors,
        duration_s=duration_s,
        input_tokens=input_tokens,
        cached_tokens=sum(timing.cached_tokens for timing in timings),
        output_tokens=output_tokens,
        draft_tokens=sum(timing.draft_tokens for timing in timings),
        accepted_draft_tokens=sum(timing.accepted_draft_tokens for timing in timings),
        requests_per_s=len(timings) / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        total_tokens_per_s=(input_tokens + output_tokens) / duration_s,
        ttft_ms=_in_ms([timing.first_token_s for timing in timings]),
        tpot_ms=_in_ms(per_token_s),
        latency_ms=_in_ms([timing.last_token_s for timing in timings]),
    )


def _in_ms(seconds: list[float]) -> Percentiles | None:
    if not seconds:
        return None
    ms = 1000 * np.array(seconds)
    return Percentiles(float(ms.mean()), *np.percentile(ms, (50, 90, 99)).tolist())
