"""What OpenAI's two completion routes say differently from the gRPC API."""

import json
import re
from typing import Any

import orjson

from farspan.protos.v1 import inference_pb2 as pb
from farspan.rpc.errors import invalid
from farspan.rpc.startup import one_line
from farspan.services import json_requests
from farspan.services.json_fields import Fields
from farspan.services.sampling_ranges import RANGES

_DEFAULT_COMPLETION_TOKENS = 16
_SURROGATE = re.compile("[\ud800-\udfff]")

# Fields that other servers act on, with the values that ask for nothing. Ignoring one would give a wrong reply.
_UNSERVED: dict[str, tuple[Any, ...]] = {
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
_UNSERVED_IN_CHAT: dict[str, tuple[Any, ...]] = _UNSERVED | {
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
_UNSERVED_IN_TEXT = _UNSERVED | {"suffix": ("",), "add_special_tokens": (True,)}


def parse_body(body: bytes) -> Fields:
    try:
        return Fields(orjson.loads(body))
    except orjson.JSONDecodeError:
        pass
    # The slower reader takes a BOM, NaN (to be refused by field) and half of a surrogate pair (left by a cut string).
    try:
        return Fields(json.loads(_SURROGATE.sub("\ufffd", json.dumps(json.loads(body), ensure_ascii=False))))
    except (ValueError, RecursionError) as error:
        raise invalid("body", f"is not valid JSON: {one_line(error)}") from None


def chat_request(body: Fields) -> pb.ChatRequest:
    _refuse_unserved(body, _UNSERVED_IN_CHAT)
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
    return json_requests.chat_request(Fields({**body.values, **changes}))


def text_request(body: Fields) -> pb.GenerateRequest:
    _refuse_unserved(body, _UNSERVED_IN_TEXT)
    request = json_requests.generate_request(body)
    if "max_tokens" not in body.values:  # an explicit null asks for no limit
        request.sampling.max_tokens = max(_DEFAULT_COMPLETION_TOKENS, request.sampling.min_tokens)
    return request


def _refuse_unserved(body: Fields, unserved: dict[str, tuple[Any, ...]]) -> None:
    for name in sorted(unserved.keys() & body.values.keys()):
        body.refuse(name, *unserved[name])
