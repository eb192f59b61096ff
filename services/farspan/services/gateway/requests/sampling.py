"""Checks a request's sampling settings and fills in the defaults."""

import hashlib
from collections.abc import Collection

from farspan.common import limits
from farspan.parser_service.server.stop_strings import check_stops
from farspan.protos.v1.inference_pb2 import SamplingParams
from farspan.protos.v1.preprocessor_pb2 import PreprocessorInfo
from farspan.protos.v1.worker_pb2 import WorkerSampling
from farspan.rpc.errors import check_limit, invalid, refusal
from farspan.services.api.sampling_ranges import LOGIT_BIAS_RANGE, check_ranges

_NEUTRAL = SamplingParams(temperature=1, top_p=1, repetition_penalty=1)


def check_sampling(params: SamplingParams, vocab_size: int, checkpoint: PreprocessorInfo) -> None:
    """Refuse the settings that are invalid whatever the prompt's length."""
    check_ranges(params)
    check_limit("n", params.n, limits.CHOICES)
    if params.HasField("max_tokens") and params.min_tokens > params.max_tokens:
        raise invalid("min_tokens", f"must be at most max_tokens ({params.max_tokens}), not {params.min_tokens}")
    try:
        check_stops(params.stop)
    except ValueError as error:
        raise refusal("stop", error) from None
    if params.stop and not checkpoint.has_tokenizer:
        raise invalid("stop", "cannot be used, since the checkpoint has no tokenizer.json")
    _check_token_ids("stop_token_ids", params.stop_token_ids, limits.STOP_TOKEN_IDS, vocab_size)
    _check_token_ids("logit_bias", params.logit_bias, limits.LOGIT_BIASES, vocab_size)
    for bias in params.logit_bias.values():
        LOGIT_BIAS_RANGE.check("logit_bias", bias)


def check_can_stop(params: SamplingParams, checkpoint: PreprocessorInfo) -> None:
    """Refuse settings that forbid a stop token, which is all that can be sampled at a grammar's end."""
    for name in ("ignore_eos", "min_tokens"):
        if getattr(params, name):
            raise invalid(name, "cannot be used with structured output (response_format or constrained tool calls)")
    if not checkpoint.eos_token_ids and not params.stop_token_ids:
        raise invalid("stop_token_ids", "are required for structured output, as the model has no EOS token")


def resolve_sampling(
    params: SamplingParams, vocab_size: int, checkpoint: PreprocessorInfo, context_left: int
) -> WorkerSampling:
    """The worker's settings, without the seed. `context_left` is how many fit in the context after the prompt."""
    merged = SamplingParams()
    for layer in (_NEUTRAL, checkpoint.defaults, params):
        merged.MergeFrom(layer)
    max_tokens = min(context_left, max(merged.max_tokens, merged.min_tokens)) if merged.max_tokens else context_left
    if is_prompt_only(params):
        max_tokens = 1  # which the gateway drops
    eos_ids = () if merged.ignore_eos else (index for index in checkpoint.eos_token_ids if index < vocab_size)
    return WorkerSampling(
        temperature=merged.temperature if merged.top_p else 0,
        top_k=merged.top_k if 0 < merged.top_k < vocab_size else 0,
        top_p=merged.top_p or 1,
        min_p=merged.min_p,
        repetition_penalty=merged.repetition_penalty,
        presence_penalty=merged.presence_penalty,
        frequency_penalty=merged.frequency_penalty,
        logit_bias=merged.logit_bias,
        min_tokens=min(merged.min_tokens, max_tokens),
        max_tokens=max_tokens,
        stop_token_ids=sorted({*merged.stop_token_ids, *eos_ids}),
        num_logprobs=min(merged.logprobs, vocab_size) if merged.HasField("logprobs") else None,
        num_prompt_logprobs=min(merged.prompt_logprobs, vocab_size) if merged.HasField("prompt_logprobs") else None,
    )


def is_prompt_only(params: SamplingParams) -> bool:
    return params.HasField("max_tokens") and params.max_tokens == 0


def choice_seed(seed: int, index: int) -> int:
    """A choice's seed. Choice 0 has the request's; the others are hashed, so that nearby seeds share no choices."""
    if index == 0:
        return seed % 2**64
    return int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest(), "little")


def _check_token_ids(param: str, token_ids: Collection[int], limit: limits.Limit, vocab_size: int) -> None:
    check_limit(param, len(token_ids), limit)
    if (largest := max(token_ids, default=0)) >= vocab_size:
        raise invalid(param, f"has token id {largest}, but the model's ids are below {vocab_size}")
