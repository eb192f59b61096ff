"""Between the worker's protobuf messages and the engine's dataclasses."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace

import grpc
import numpy as np
from numpy.typing import NDArray

from farspan.kv_store.block_hash import split_hashes
from farspan.model_worker.engine.request import FinishReason, Output, Request
from farspan.model_worker.multimodal.item import MediaItem
from farspan.model_worker.runner.outputs import TokenLogprobs
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.sampling.grammars.source import GrammarSource, ThinkingBudget
from farspan.protos.v1 import common_pb2, worker_pb2
from farspan.rpc.errors import failure

_FINISH_REASONS = {
    FinishReason.STOP: common_pb2.FINISH_REASON_STOP,
    FinishReason.LENGTH: common_pb2.FINISH_REASON_LENGTH,
}


def keep_only_prompt(message: worker_pb2.WorkerRequest) -> None:
    """Clear the fields that a prefill-only request ignores."""
    for name in ("generated_token_ids", "grammar", "forks"):
        message.ClearField(name)
    message.sampling.CopyFrom(worker_pb2.WorkerSampling(top_p=1, repetition_penalty=1, max_tokens=1))


def decode_request(message: worker_pb2.WorkerRequest, ids: Sequence[Hashable], media: Sequence[MediaItem]) -> Request:
    """`ids` are those of the request and its forks. Raises `ValueError` for a field that cannot be read."""
    sampling = message.sampling
    params = SamplingParams(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=dict(sampling.logit_bias),
        seed=sampling.seed,
        min_tokens=sampling.min_tokens,
        max_tokens=sampling.max_tokens,
        stop_token_ids=tuple(sampling.stop_token_ids),
        num_logprobs=sampling.num_logprobs if sampling.HasField("num_logprobs") else None,
        num_prompt_logprobs=sampling.num_prompt_logprobs if sampling.HasField("num_prompt_logprobs") else None,
    )
    if not message.age_s >= 0:
        raise ValueError("age_s must be 0 or more")
    first = Request(
        ids[0],
        _token_ids("prompt_token_ids", message.prompt_token_ids),
        params,
        _token_ids("generated_token_ids", message.generated_token_ids),
        split_hashes(message.block_hashes),
        message.cache_salt,
        media,
        message.num_scored_tokens,
        group=message.group or None,
        priority=message.priority,
        queued_at=time.monotonic() - message.age_s,
        lease_id=message.prefill_lease_id,
    )
    forks = [
        replace(
            first,
            id=fork_id,
            params=replace(params, seed=fork.seed, num_prompt_logprobs=None),
            generated_ids=_token_ids("generated_token_ids", fork.generated_token_ids),
        )
        for fork_id, fork in zip(ids[1:], message.forks, strict=True)
    ]
    return replace(first, forks=forks)


def decode_grammar(message: worker_pb2.Grammar) -> GrammarSource:
    budget = None
    if message.HasField("thinking_budget"):
        given = message.thinking_budget
        enders = tuple(ender.encode() for ender in given.enders)
        budget = ThinkingBudget(given.max_tokens, given.opener.encode(), given.closer.encode(), enders)
    markers, param = frozenset(message.marker_token_ids), message.source or "grammar"
    return GrammarSource(message.lark, message.user_lark, message.format_json, markers, param, budget)


def encode_output(message: worker_pb2.WorkerOutput, wire_id: int, output: Output, previous: Output | None) -> None:
    """Add one request's output to a step's message. `previous` is its output before this one."""
    if output.token_ids:
        if previous is None:
            start = message.starts.add(request_id=wire_id, num_cached_tokens=output.num_cached_tokens)
            start.num_matched_tokens = output.num_matched_tokens
            if timings := output.timings:
                start.queue_s = max(0, timings.scheduled_ns - timings.arrived_ns) / 1e9
                start.prefill_s = max(0, timings.first_token_ns - timings.scheduled_ns) / 1e9
        if num_drafted := output.num_draft_tokens - (previous.num_draft_tokens if previous else 0):
            num_accepted = output.num_accepted_tokens - (previous.num_accepted_tokens if previous else 0)
            message.drafts.add(request_id=wire_id, num_draft_tokens=num_drafted, num_accepted_tokens=num_accepted)
        message.request_ids.append(wire_id)
        message.token_counts.append(len(output.token_ids))
        message.token_ids.extend(output.token_ids)
    if output.logprobs:
        _encode_logprobs(message.logprobs.add(request_id=wire_id), output.logprobs)
    if output.finish_reason is FinishReason.SAMPLING_FAILED:
        reason = "no token can be sampled: the model's logits are NaN or infinite, or every token is masked"
        encode_failure(message, wire_id, grpc.StatusCode.INTERNAL, reason)
    elif output.finish_reason is FinishReason.GRAMMAR_DEAD_END:
        reason = (
            "the schema or grammar cannot be met from here: nothing fits it, it needs a token that is in "
            "stop_token_ids, or it is too complex to follow"
        )
        encode_failure(message, wire_id, grpc.StatusCode.INVALID_ARGUMENT, reason)
    elif output.finish_reason is FinishReason.KV_LOAD_FAILED:
        encode_failure(message, wire_id, grpc.StatusCode.UNAVAILABLE, output.failure)
    elif output.finish_reason is not None:
        message.ends.add(request_id=wire_id, finish_reason=_FINISH_REASONS[output.finish_reason])


def encode_prompt_logprobs(message: worker_pb2.WorkerOutput, wire_id: int, tokens: list[TokenLogprobs]) -> None:
    _encode_logprobs(message.prompt_logprobs.add(request_id=wire_id, ranks=[it.rank for it in tokens]), tokens)


def _encode_logprobs(entry: worker_pb2.RequestLogprobs, tokens: list[TokenLogprobs]) -> None:
    for token in tokens:
        entry.logprobs.append(token.logprob)
        entry.top_token_ids.extend(token.top_token_ids)
        entry.top_logprobs.extend(token.top_logprobs)


def encode_failure(message: worker_pb2.WorkerOutput, wire_id: int, status: grpc.StatusCode, reason: str) -> None:
    message.ends.add(request_id=wire_id, failure=failure(status, reason))


def _token_ids(name: str, packed: bytes) -> NDArray[np.int32]:
    if len(packed) % 4:
        raise ValueError(f"{name} has {len(packed)} bytes, which is not a whole number of int32s")
    return np.frombuffer(packed, dtype="<i4")
