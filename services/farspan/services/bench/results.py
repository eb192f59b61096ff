"""What a run measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, slots=True)
class RequestResult:
    """The reply to one request, with its token counts. Times are from when the request was sent."""

    text: str  # without the reasoning
    is_cut_off: bool  # by max_tokens or the context window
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
class Answer:
    line: int  # of the question, in its file
    expected: str
    reply: str | None  # None if the request failed
    strict_match: bool
    flexible_match: bool


@dataclass(frozen=True, slots=True)
class Score:
    """GSM8K accuracy. The matches are fractions of all questions asked, so a failed request counts as wrong."""

    questions: int
    shots: int
    strict_match: float
    flexible_match: float
    cut_off: int
    answers: list[Answer]


@dataclass(frozen=True, slots=True)
class BenchResult:
    """The result of a run. Counts cover the completed requests, and rates are over the run's wall time."""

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
    left_out: dict[str, list[int]] = field(default_factory=dict)  # what was not sent, and its lines in the file
    score: Score | None = None


def summarize(model: str, replies: Sequence[RequestResult], errors: list[str], duration_s: float) -> BenchResult:
    input_tokens = sum(reply.input_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    per_token_s = [(r.last_token_s - r.first_token_s) / (r.output_tokens - 1) for r in replies if r.output_tokens > 1]
    return BenchResult(
        model=model,
        completed=len(replies),
        errors=errors,
        duration_s=duration_s,
        input_tokens=input_tokens,
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        output_tokens=output_tokens,
        draft_tokens=sum(reply.draft_tokens for reply in replies),
        accepted_draft_tokens=sum(reply.accepted_draft_tokens for reply in replies),
        requests_per_s=len(replies) / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        total_tokens_per_s=(input_tokens + output_tokens) / duration_s,
        ttft_ms=_in_ms([reply.first_token_s for reply in replies]),
        tpot_ms=_in_ms(per_token_s),
        latency_ms=_in_ms([reply.last_token_s for reply in replies]),
    )


def _in_ms(seconds: list[float]) -> Percentiles | None:
    if not seconds:
        return None
    ms = 1000 * np.array(seconds)
    return Percentiles(float(ms.mean()), *np.percentile(ms, (50, 90, 99)).tolist())
