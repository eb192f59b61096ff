"""The error for a prompt that fills the context window. Agents shorten their history only if they recognise it."""

import re

import grpc

from farspan.rpc.errors import RequestError

_REASON = "context_length_exceeded"


def overflow(max_model_len: int, num_tokens: int, param: str, is_estimate: bool = False) -> RequestError:
    message = (
        f"This model's maximum context length is {max_model_len} tokens. However, your prompt has "
        f"{'about ' * is_estimate}{num_tokens} tokens, which leaves no room for a reply. Please shorten it."
    )
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, param, _REASON)


def overflow_lengths(error: RequestError) -> tuple[int, int] | None:
    """The context's length and the prompt's, if `error` is an `overflow`."""
    lengths = re.findall(r"\d+", error.message) if error.reason == _REASON else []
    return (int(lengths[0]), int(lengths[1])) if len(lengths) == 2 else None
