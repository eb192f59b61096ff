"""Replays conversations in ShareGPT's format, as chat requests.

A turn's history has the recorded replies, not the server's own, and its reply is forced to the recorded length. So
every server is given the same work.
"""

import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from farspan.checkpoint.files import resolve_checkpoint
from farspan.common.errors import StartupError, one_line
from farspan.services.bench.config import BenchConfig
from farspan.services.bench.data_files import parse_records
from farspan.services.bench.targets import GrpcTarget, ServedModel, Target
from farspan.services.bench.workload import Plan, Request, fresh_salt, text_warmups

CountTokens = Callable[[str], Awaitable[int]]

_LISTS = ("conversations", "conversation", "messages", "items")
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_OTHER = "other"  # a tool, or anything else that is not plain text

# Only the server knows its chat template, so this much of the window is set aside for it.
_TEMPLATE_TOKENS, _TEMPLATE_TOKENS_PER_MESSAGE = 128, 8

_NO_EXCHANGE = "conversations with no question that has a reply"
_NOT_TEXT = "turns that have or follow a tool call, a file or an unknown speaker"
_TOO_LONG = "turns that would pass the context window"


@dataclass(frozen=True, slots=True)
class _Conversation:
    line: int
    system: str
    exchanges: list[tuple[str, str]]  # the user's text, and the recorded reply
    is_cut: bool  # it went on with something that cannot be replayed


class ShareGpt:
    def __init__(self, config: BenchConfig) -> None:
        self._config, self._path = config, config.required_path()
        self._conversations = parse_records(self._path, _conversation)
        if not any(conversation.exchanges for conversation in self._conversations):
            raise StartupError(f"{self._path} has no conversation in which gpt or assistant answers human or user")

    async def plan(self, target: Target, model: ServedModel) -> Plan:
        config = self._config
        count_tokens = await _token_counter(config.tokenizer, target, model)
        window = min(filter(None, (config.max_model_len, model.max_model_len)), default=None)
        options = {"ignore_eos": True, **fresh_salt()}
        sessions, left_out = [], defaultdict(list)
        for conversation in random.Random(config.seed or 0).sample(self._conversations, len(self._conversations)):
            session = await self._session(conversation, count_tokens, window, options)
            if len(session) < min(len(conversation.exchanges), config.max_turns):
                left_out[_TOO_LONG].append(conversation.line)
            elif conversation.is_cut and len(session) < config.max_turns:
                left_out[_NOT_TEXT].append(conversation.line)
            elif not session:
                left_out[_NO_EXCHANGE].append(conversation.line)
            if session:
                sessions.append(session)
            if len(sessions) == config.sample_size:
                break
        if not sessions:
            raise StartupError(
                f"no conversation in {self._path} fits a context window of {window} tokens, "
                f"of which {_TEMPLATE_TOKENS} are set aside for the chat template"
            )
        warmups = text_warmups(config.num_warmups, as_chat=True)
        return Plan(warmups, sessions, {reason: sorted(lines) for reason, lines in left_out.items()})

    async def _session(
        self, conversation: _Conversation, count_tokens: CountTokens, window: int | None, options: dict[str, Any]
    ) -> list[Request]:
        history, num_tokens, requests = [], _TEMPLATE_TOKENS, []
        if conversation.system:
            history.append({"role": "system", "content": conversation.system})
            num_tokens += _TEMPLATE_TOKENS_PER_MESSAGE + await count_tokens(conversation.system)
        for turn, (question, answer) in enumerate(conversation.exchanges[: self._config.max_turns], 1):
            num_tokens += 2 * _TEMPLATE_TOKENS_PER_MESSAGE + await count_tokens(question)
            num_recorded = await count_tokens(answer)
            max_tokens = self._config.sharegpt_output_len or max(num_recorded, 1)
            if window and num_tokens + max_tokens > window:
                break
            history.append({"role": "user", "content": question})
            source = f"{self._path}, line {conversation.line}, turn {turn}"
            requests.append(Request(history.copy(), options | {"max_tokens": max_tokens}, source))
            history.append({"role": "assistant", "content": answer})
            num_tokens += num_recorded
        return requests


def _conversation(line: int, record: Any) -> _Conversation:
    if not isinstance(record, dict) or not any(key in record for key in _LISTS):
        raise ValueError('expected an object with "conversations" or "messages"')
    turns = _first_of(record, _LISTS) or []
    if not isinstance(turns, list):
        raise ValueError("the conversation must be an array of turns")
    instructions = [system] if isinstance(system := record.get("system"), str) and system.strip() else []
    dialogue: list[tuple[str, str]] = []
    is_cut = bool(_first_of(record, ("image", "images", "video", "videos")))
    for role, text in () if is_cut else _turns(turns):
        if is_cut := role == _OTHER:
            break
        if role == "system":
            if not dialogue:  # a later one is a note from the chat site, such as "regenerated"
                instructions.append(text)
        elif dialogue or role == "user":  # a long conversation that was split in parts may start with a reply
            dialogue.append((role, text))
    # Many templates require user and assistant to alternate.
    texts = ["\n\n".join(text for _, text in run) for _, run in groupby(dialogue, key=lambda turn: turn[0])]
    exchanges = list(zip(texts[::2], texts[1::2], strict=False))
    return _Conversation(line, "\n\n".join(instructions), exchanges, is_cut)


def _turns(turns: list[Any]) -> Iterator[tuple[str, str]]:
    """The role and text of each turn that is not empty."""
    for number, turn in enumerate(turns, 1):
        speaker = _first_of(turn, ("from", "role")) if isinstance(turn, dict) else None
        if not isinstance(speaker, str) or not turn.keys() & {"value", "content", "text", "tool_calls"}:
            raise ValueError(f'turn {number} must be an object with "from" and "value", or "role" and "content"')
        text = _text(_first_of(turn, ("value", "content", "text")))
        if text is None or turn.get("tool_calls"):
            yield _OTHER, ""
        elif text.strip():
            yield _ROLES.get(speaker.strip().lower(), _OTHER), text


def _text(content: Any) -> str | None:
    """A turn's content as text, or None if it holds anything else."""
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        return "\n".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else None
    return None if isinstance(content, dict) else "" if content is None else str(content)


def _first_of(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


async def _token_counter(name: str | None, target: Target, model: ServedModel) -> CountTokens:
    if name is None and isinstance(target, GrpcTarget):
        return target.count_tokens
    from tokenizers import Tokenizer

    if name is None and "/" not in model.name:
        raise StartupError(f"give --tokenizer, to count tokens with: {model.name!r} is not a hub name or a path")
    try:
        tokenizer = Tokenizer.from_file(str(resolve_checkpoint(name or model.name, weights=False) / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"--tokenizer must name the model's folder or hub name: {one_line(error)}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()

    async def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    return count_tokens
