"""Replies in the JSON of OpenAI's chat and text completions, with vLLM's token ids and our seed."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Set

import orjson

from farspan.protos.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    ToolCallDelta,
)
from farspan.protos.v1.inference_pb2 import ChoiceDelta, Reply, SamplingParams, TokenLogprob, Usage
from farspan.rpc.errors import RequestError
from farspan.services.api.custom_tools import input_of
from farspan.services.gateway.http.openai.errors import error_body
from farspan.services.gateway.http.protocol import Accepted, Json

_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length", FINISH_REASON_TOOL_CALLS: "tool_calls"}
_DONE = b"data: [DONE]\n\n"


class ReplyFormat(ABC):
    """The `ReplyEncoder` of both routes."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, sampling: SamplingParams, with_usage: bool) -> None:
        self._num_choices, self._with_usage = sampling.n or 1, with_usage
        self._num_top = sampling.logprobs if sampling.HasField("logprobs") else None
        self._num_prompt_top = sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None

    def start(self, accepted: Accepted) -> bytes:
        header = accepted.header
        self._prompt_token_ids = header.prompt_token_ids[:]  # empty unless token ids were asked for
        self._with_ids = bool(self._prompt_token_ids)
        self._envelope = {
            "id": self.id_prefix + header.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": header.model,
            "seed": header.seed,
        }
        return _events(self.opening_chunks())

    def add(self, reply: Reply) -> bytes:
        events = _events([self._envelope | {"choices": [self._choice(it, streaming=True)]} for it in reply.choices])
        if not reply.HasField("usage"):
            return events
        return events + _events([self.usage_chunk(reply.usage)] if self._with_usage else []) + _DONE

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def fail(self, error: RequestError) -> bytes:
        return _events([error_body(error)]) + _DONE

    def whole(self, reply: Reply) -> Json:
        choices = [self._choice(choice, streaming=False) for choice in reply.choices]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": _usage(reply.usage)}

    def opening_chunks(self) -> list[Json]:
        return []

    def usage_chunk(self, usage: Usage) -> Json:
        return self._envelope | {"choices": [], "usage": _usage(usage)}

    def _choice(self, delta: ChoiceDelta, streaming: bool) -> Json:
        choice = {
            "index": delta.index,
            **self._text(delta, streaming),
            "logprobs": None if self._num_top is None else self._logprobs(delta),
            "finish_reason": _FINISH_REASONS.get(delta.finish_reason),
        }
        if self._with_ids:
            choice["token_ids"] = delta.token_ids[:]
        return choice

    def _prompt_logprobs(self, delta: ChoiceDelta) -> Json:
        """vLLM's form: for each position after the first, the token and the likeliest ones, by id."""
        if self._num_prompt_top is None:
            return {}

        def position(token: TokenLogprob) -> Json:
            ranked = [*enumerate(token.top[: self._num_prompt_top], 1), (token.rank, token)]
            return {
                str(it.token_id): {"logprob": it.logprob, "rank": rank, "decoded_token": _token_name(it)}
                for rank, it in reversed(ranked)
            }

        return {
            "prompt_logprobs": [_encoded(position(token)) if token.rank else None for token in delta.prompt_logprobs]
        }

    @abstractmethod
    def _text(self, delta: ChoiceDelta, streaming: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: ChoiceDelta) -> Json: ...


class ChatFormat(ReplyFormat):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, sampling: SamplingParams, with_usage: bool, custom_tools: Set[str], with_reasoning: bool
    ) -> None:
        super().__init__(sampling, with_usage)
        self._custom_tools, self._with_reasoning = custom_tools, with_reasoning
        self._custom_calls: dict[int, list[ToolCallDelta]] = {}  # by choice; each is sent once its input is whole

    def whole(self, reply: Reply) -> Json:
        return self._with_prompt(super().whole(reply)) | self._prompt_logprobs(reply.choices[0])

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        first, *others = (self._envelope | {"choices": [{"index": i, **role}]} for i in range(self._num_choices))
        return [self._with_prompt(first), *others]

    def _with_prompt(self, body: Json) -> Json:
        return body | {"prompt_token_ids": self._prompt_token_ids} if self._prompt_token_ids else body

    def _text(self, delta: ChoiceDelta, streaming: bool) -> Json:
        calls = list(self._calls(delta, streaming)) if delta.tool_calls else []
        message: Json = {"content": delta.content or (None if calls or delta.reasoning else "")}
        if delta.reasoning and self._with_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if calls:
            message["tool_calls"] = calls
        return {"delta": message} if streaming else {"message": {"role": "assistant", **message}}

    def _calls(self, delta: ChoiceDelta, streaming: bool) -> Iterator[Json]:
        for call in delta.tool_calls:
            index = {"index": call.index} if streaming else {}
            if call.name in self._custom_tools or delta.index in self._custom_calls:
                self._custom_calls.setdefault(delta.index, []).append(call)
                if call.HasField("complete"):
                    yield index | _custom_call(self._custom_calls.pop(delta.index))
            elif call.id or call.arguments_json:
                yield index | _function_call(call)

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        def entry(token: TokenLogprob) -> Json:
            return {"token": _token_name(token), "logprob": token.logprob, "bytes": list(token.token_bytes)}

        entries = (entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in delta.logprobs)
        return {"content": list(map(_encoded, entries))}


class TextFormat(ReplyFormat):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, sampling: SamplingParams, with_usage: bool, echoes: bool) -> None:
        super().__init__(sampling, with_usage)
        self._echoes = echoes
        self._started_choices: set[int] = set()
        self._num_chars: Counter[int] = Counter()

    def _text(self, delta: ChoiceDelta, streaming: bool) -> Json:
        fields = {"text": delta.content} | self._prompt_logprobs(delta)
        self._with_ids |= bool(delta.prompt_token_ids)  # where there are several prompts
        if self._with_ids and delta.index not in self._started_choices:
            self._started_choices.add(delta.index)
            fields["prompt_token_ids"] = delta.prompt_token_ids[:] or self._prompt_token_ids
        return fields

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        echoed, offsets = delta.prompt_logprobs if self._echoes else (), []
        tokens = [*echoed, *delta.logprobs]
        for token in tokens:
            offsets.append(self._num_chars[delta.index])
            self._num_chars[delta.index] += sum(byte & 0xC0 != 0x80 for byte in token.token_bytes)  # UTF-8 lead bytes
        logprobs: list[float | None] = [token.logprob for token in tokens]
        tops: list[orjson.Fragment | None] = [
            _encoded({_token_name(top): top.logprob for top in (*token.top[: self._num_top], token)})
            for token in tokens
        ]
        if echoed and not echoed[0].rank:  # nothing predicts the prompt's first token
            logprobs[0] = tops[0] = None
        names = [_token_name(token) for token in tokens]
        return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}


def _encoded(value: Json) -> orjson.Fragment:
    """A token's part of a reply. Millions of objects would hold the GIL to be written, collected and freed."""
    return orjson.Fragment(orjson.dumps(value).decode())  # the bytes would keep a buffer of a kilobyte or more


def _events(bodies: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(body) for body in bodies])


def _function_call(call: ToolCallDelta) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments_json}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}


def _custom_call(pieces: list[ToolCallDelta]) -> Json:
    text = input_of("".join(piece.arguments_json for piece in pieces))
    return {"id": pieces[0].id, "type": "custom", "custom": {"name": pieces[0].name, "input": text}}


def _token_name(token: TokenLogprob) -> str:
    """A token's text, or a unique stand-in if its bytes are empty or not valid UTF-8."""
    try:
        return token.token_bytes.decode() or f"token_id:{token.token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes)


def _usage(usage: Usage) -> Json:
    completion_details = {"reasoning_tokens": usage.reasoning_tokens}
    if usage.draft_tokens:
        completion_details["accepted_prediction_tokens"] = usage.accepted_draft_tokens
        completion_details["rejected_prediction_tokens"] = usage.draft_tokens - usage.accepted_draft_tokens
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": completion_details,
    }
