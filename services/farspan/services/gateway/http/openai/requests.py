"""Parses the bodies of OpenAI's chat and text completion routes into the gRPC API's requests."""

import json
from dataclasses import dataclass
from typing import Any

from farspan.common import limits
from farspan.common.errors import one_line
from farspan.common.json_text import count_values
from farspan.protos.v1 import inference_pb2 as pb
from farspan.rpc.errors import check_limit, invalid, too_large
from farspan.services.api import openai_json
from farspan.services.api.json_fields import Fields
from farspan.services.api.sampling_ranges import RANGES

_DEFAULT_COMPLETION_TOKENS = 16

# Fields that other servers act on, with the values that have no effect. Ignoring one would give a wrong reply.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "echo": (False,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "prompt_logprobs": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
}
_UNSUPPORTED_IN_CHAT: dict[str, tuple[Any, ...]] = _UNSUPPORTED | {
    "functions": ([],),
    "function_call": ("auto", "none"),
    "modalities": (["text"],),
    "audio": (),
    "documents": (),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "chat_template": (),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "add_special_tokens": (False,),
}
_UNSUPPORTED_IN_TEXT = _UNSUPPORTED | {"suffix": ("",), "add_special_tokens": (True,)}


@dataclass(frozen=True, slots=True)
class Completion:
    request: pb.ChatRequest | pb.GenerateRequest
    is_stream: bool
    with_usage: bool


def read_chat(data: bytes) -> Completion:
    body = _parse(data)
    _refuse_unsupported(body, _UNSUPPORTED_IN_CHAT)
    _check_counts(body)
    _check_messages(body.require("messages", list))
    changes: dict[str, Any] = {"logprobs": None}
    if (max_tokens := body.get("max_completion_tokens", int)) is not None:
        RANGES["max_tokens"].check("max_completion_tokens", max_tokens)
        changes["max_tokens"] = max_tokens
    top_logprobs = body.get("top_logprobs", int) or 0
    RANGES["logprobs"].check("top_logprobs", top_logprobs)
    if body.get("logprobs", bool):
        changes["logprobs"] = top_logprobs
    elif top_logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return _completion(body, openai_json.chat_request(Fields({**body.values, **changes})))


def read_text(data: bytes) -> Completion:
    body = _parse(data)
    _refuse_unsupported(body, _UNSUPPORTED_IN_TEXT)
    _check_counts(body)
    request = openai_json.generate_request(body)
    if "max_tokens" not in body.values:  # an explicit null asks for no limit
        request.sampling.max_tokens = max(_DEFAULT_COMPLETION_TOKENS, request.sampling.min_tokens)
    return _completion(body, request)


def _completion(body: Fields, request: pb.ChatRequest | pb.GenerateRequest) -> Completion:
    with_usage = body.child("stream_options").get("include_usage", bool)
    return Completion(request, bool(body.get("stream", bool)), bool(with_usage))


def _parse(data: bytes) -> Fields:
    check_limit("body", count_values(data), limits.VALUES)
    try:
        return Fields(json.loads(data))
    except RecursionError:
        raise too_large("body", limits.JSON_DEPTH) from None
    except UnicodeDecodeError as error:
        raise invalid("body", f"is not {error.encoding.upper()}: see byte {error.start}") from None
    except ValueError as error:
        raise invalid("body", f"is not valid JSON: {one_line(error)}") from None


def _check_counts(body: Fields) -> None:
    """Check list sizes before any conversion, so that a refusal is quick. gRPC checks them while it decodes."""
    for name, limit in (("tools", limits.TOOLS), ("stop", limits.STOP_STRINGS), ("logit_bias", limits.LOGIT_BIASES)):
        if isinstance(field := body.values.get(name), list | dict):
            check_limit(name, len(field), limit)


def _check_messages(messages: list[Any]) -> None:
    check_limit("messages", len(messages), limits.MESSAGES)
    for name, limit in (("content", limits.CONTENT_PARTS), ("tool_calls", limits.TOOL_CALLS)):
        fields = (message.get(name) for message in messages if isinstance(message, dict))
        check_limit("messages", sum(len(field) for field in fields if isinstance(field, list)), limit)


def _refuse_unsupported(body: Fields, unsupported: dict[str, tuple[Any, ...]]) -> None:
    for name in sorted(unsupported.keys() & body.values.keys()):
        body.refuse(name, *unsupported[name])
