"""Replies in the JSON of OpenAI's chat and text completions, with vLLM's token ids and our seed."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from farspan.protos.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    ToolCallDelta,
)
from farspan.protos.v1.inference_pb2 import ChoiceDelta, Reply, SamplingParams, TokenLogprob, Usage

Json = dict[str, Any]

_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length", FINISH_REASON_TOOL_CALLS: "tool_calls"}


class ReplyFormat(ABC):
    """Formats one reply, whole or chunk by chunk."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, header: Reply, sampling: SamplingParams) -> None:
        self._num_choices = sampling.n or 1
        self._with_logprobs = sampling.HasField("logprobs")
        self._prompt_token_ids = header.prompt_token_ids[:]  # empty unless token ids were asked for
        self._envelope = {
            "id": self.id_prefix + header.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": header.model,
            "seed": header.seed,
        }

    def whole(self, reply: Reply) -> Json:
        choices = [self._choice(choice, streaming=False) for choice in reply.choices]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": _usage(reply.usage)}

    def opening_chunks(self) -> list[Json]:
        return []

    def chunk(self, delta: ChoiceDelta) -> Json:
        return self._envelope | {"choices": [self._choice(delta, streaming=True)]}

    def usage_chunk(self, usage: Usage) -> Json:
        return self._envelope | {"choices": [], "usage": _usage(usage)}

    def _choice(self, delta: ChoiceDelta, streaming: bool) -> Json:
        choice = {
            "index": delta.index,
            **self._text(delta, streaming),
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": _FINISH_REASONS.get(delta.finish_reason),
        }
        if self._prompt_token_ids:
            choice["token_ids"] = delta.token_ids[:]
        return choice

    @abstractmethod
    def _text(self, delta: ChoiceDelta, streaming: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: ChoiceDelta) -> Json: ...


class ChatFormat(ReplyFormat):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, reply: Reply) -> Json:
        return self._with_prompt(super().whole(reply))

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        first, *others = (self._envelope | {"choices": [{"index": i, **role}]} for i in range(self._num_choices))
        return [self._with_prompt(first), *others]

    def _with_prompt(self, body: Json) -> Json:
        return body | {"prompt_token_ids": self._prompt_token_ids} if self._prompt_token_ids else body

    def _text(self, delta: ChoiceDelta, streaming: bool) -> Json:
        calls = [_tool_call(call, streaming) for call in delta.tool_calls if call.id or call.arguments_json]
        message: Json = {"content": delta.content or (None if calls or delta.reasoning else "")}
        if delta.reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if calls:
            message["tool_calls"] = calls
        return {"delta": message} if streaming else {"message": {"role": "assistant", **message}}

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        def entry(token: TokenLogprob) -> Json:
            return {"token": _token_name(token), "logprob": token.logprob, "bytes": list(token.token_bytes)}

        return {"content": [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in delta.logprobs]}


class TextFormat(ReplyFormat):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, header: Reply, sampling: SamplingParams) -> None:
        super().__init__(header, sampling)
        self._started_choices: set[int] = set()
        self._num_chars: Counter[int] = Counter()

    def _text(self, delta: ChoiceDelta, streaming: bool) -> Json:
        if self._prompt_token_ids and delta.index not in self._started_choices:
            self._started_choices.add(delta.index)
            return {"text": delta.content, "prompt_token_ids": self._prompt_token_ids}
        return {"text": delta.content}

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        offsets = []
        for token in delta.logprobs:
            offsets.append(self._num_chars[delta.index])
            self._num_chars[delta.index] += sum(byte & 0xC0 != 0x80 for byte in token.token_bytes)  # UTF-8 lead bytes
        return {
            "tokens": [_token_name(token) for token in delta.logprobs],
            "token_logprobs": [token.logprob for token in delta.logprobs],
            "top_logprobs": [{_token_name(t): t.logprob for t in (*token.top, token)} for token in delta.logprobs],
            "text_offset": offsets,
        }


def _tool_call(call: ToolCallDelta, streaming: bool) -> Json:
    index = {"index": call.index} if streaming else {}
    if not call.id:
        return index | {"function": {"arguments": call.arguments_json}}
    return index | {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments_json},
    }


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
