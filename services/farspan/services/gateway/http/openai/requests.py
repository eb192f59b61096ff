"""Parses the bodies of OpenAI's chat and text completion routes into the gRPC API's requests."""

from typing import Any

from farspan.common import limits
from farspan.protos.v1 import inference_pb2 as pb
from farspan.rpc.errors import invalid
from farspan.services.api import openai_json
from farspan.services.api.json_fields import Fields
from farspan.services.api.response_formats import format_field
from farspan.services.api.sampling_ranges import RANGES, check_ranges
from farspan.services.gateway.http.body import check_counts, check_inner_counts, parse_json
from farspan.services.gateway.http.openai.replies import ChatFormat, TextFormat
from farspan.services.gateway.http.protocol import Completion

_DEFAULT_COMPLETION_TOKENS = 16

# Fields that other servers act on, with the values that have no effect. Ignoring one would give a wrong reply.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "use_beam_search": (False,),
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
    "echo": (False,),
    "web_search_options": (),
    "add_special_tokens": (False,),
}
_UNSUPPORTED_IN_TEXT = _UNSUPPORTED | {"suffix": ("",), "thinking_token_budget": (-1,)}


def read_chat(data: bytes) -> Completion:
    body = _parse(data)
    _check_conversation(body)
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
    request = openai_json.chat_request(Fields({**body.values, **changes}))
    tools = zip(body.children("tools"), request.conversation.tools, strict=True)
    encoder = ChatFormat(
        request.sampling,
        _with_usage(body),
        custom_tools={tool.name for given, tool in tools if given.get("type", str) == "custom"},
        with_reasoning=body.get("include_reasoning", bool) is not False,
    )
    return Completion(request, encoder, bool(body.get("stream", bool)), {"response_format": format_field(body)})


def read_text(data: bytes) -> Completion:
    body = _parse(data)
    _refuse_unsupported(body, _UNSUPPORTED_IN_TEXT)
    request = openai_json.generate_request(body)
    sampling = request.sampling
    if "max_tokens" not in body.values:  # an explicit null asks for no limit
        sampling.max_tokens = max(_DEFAULT_COMPLETION_TOKENS, sampling.min_tokens)
    encoder = TextFormat(sampling, _with_usage(body), request.echo)
    if request.echo and sampling.HasField("logprobs"):
        check_ranges(sampling)  # while each field still has the value that the client gave it
        sampling.prompt_logprobs = max(sampling.prompt_logprobs, sampling.logprobs)
    return Completion(request, encoder, bool(body.get("stream", bool)), {"response_format": format_field(body)})


def read_conversation(body: Fields) -> pb.Conversation:
    check_counts(body, tools=limits.TOOLS)
    _check_conversation(body)
    return openai_json.conversation(body)


def _parse(data: bytes) -> Fields:
    body = parse_json(data)
    check_counts(body, tools=limits.TOOLS, stop=limits.STOP_STRINGS, logit_bias=limits.LOGIT_BIASES)
    if body.get("stream", bool) and body.get("prompt_logprobs", int) is not None:
        raise invalid("prompt_logprobs", "cannot be streamed")
    return body


def _with_usage(body: Fields) -> bool:
    return bool(body.child("stream_options").get("include_usage", bool))


def _check_conversation(body: Fields) -> None:
    _refuse_unsupported(body, _UNSUPPORTED_IN_CHAT)
    check_counts(body, messages=limits.MESSAGES)
    check_inner_counts(body, "messages", content=limits.CONTENT_PARTS, tool_calls=limits.TOOL_CALLS)


def _refuse_unsupported(body: Fields, unsupported: dict[str, tuple[Any, ...]]) -> None:
    for name in sorted(unsupported.keys() & body.values.keys()):
        body.refuse(name, *unsupported[name])
