"""Turns a prompt of any kind into checked token ids and block hashes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from farspan import tracing
from farspan.checkpoint.files import is_present, read_json
from farspan.checkpoint.tokenizer_config import TokenizerConfig
from farspan.common import limits
from farspan.common.errors import StartupError
from farspan.kv_store.block_hash import hash_blocks, root_hash
from farspan.parser_service.engine.dialects import Dialect
from farspan.protos.v1.inference_pb2 import Conversation, Message
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt, PrepareRequest, PromptTarget
from farspan.rpc.errors import RequestError, invalid, too_large
from farspan.rpc.overflow import overflow
from farspan.services.preprocessor.chat.detection import dialect_of_model_type
from farspan.services.preprocessor.chat.render import adds_generation_prompt, render_conversation
from farspan.services.preprocessor.chat.template import JsonObject
from farspan.services.preprocessor.chat.template_set import TemplateSet
from farspan.services.preprocessor.media import placeholders
from farspan.services.preprocessor.media.marks import MediaMarks
from farspan.services.preprocessor.media.parts import MediaPart, find_media
from farspan.services.preprocessor.media.processor import Item, MediaProcessor
from farspan.services.preprocessor.media.reader import MediaReader
from farspan.services.preprocessor.output_rules import chat_rules, text_rules
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer, TooManyTokens
from farspan.services.preprocessor.tokenizing.turn_cache import PieceCache


class PromptBuilder:
    """One checkpoint's tokenizer and chat template. Safe to use from several threads."""

    def __init__(
        self,
        folder: Path,
        eos_ids: Iterable[int] = (),
        chat_template_path: str | None = None,
        dialect: Dialect | None = None,
        processor: MediaProcessor | None = None,
    ) -> None:
        """`dialect` overrides the one that the checkpoint shows."""
        self.dialect = dialect
        self.eos_ids = set(eos_ids)
        self.tokenizer: PromptTokenizer | None = None
        self._media = MediaReader(processor) if processor else None
        self._placeholders = processor.placeholders if processor else {}
        self._media_tokens = (*self._placeholders.values(), *(processor.brackets if processor else ()))
        self.templates: TemplateSet | None = None
        self._default_variables: JsonObject = {}
        if not is_present(folder / "tokenizer.json"):
            return
        config = TokenizerConfig.load(folder)
        self.tokenizer = tokenizer = PromptTokenizer(
            folder / "tokenizer.json", config, self.eos_ids, self._media_tokens
        )
        self._pieces = PieceCache(tokenizer)
        self.templates = TemplateSet(folder, config, tokenizer, chat_template_path)
        found = self.templates.dialect
        if dialect is None or (found and found.family == dialect.name):  # the template knows the variant
            dialect = found or dialect_of_model_type(str(read_json(folder / "config.json").get("model_type")))
        self.dialect = dialect
        self._marker_ids = {
            each.name: sorted(index for text, index in tokenizer.special_ids.items() if each.keeps_token(text))
            for each in filter(None, (dialect, dialect and dialect.when_thinking))
        }
        end_tokens = {config.named_tokens.get("eos_token", ""), *self.templates.end_tokens}
        if dialect:  # a token that the dialect reads, such as harmony's end of a message, does not end the reply
            end_tokens = {it for it in end_tokens if not dialect.keeps_token(it)} | {*dialect.stop_tokens}
        self.eos_ids |= {tokenizer.special_ids[text] for text in end_tokens if text in tokenizer.special_ids}

    def set_default_variables(self, variables: JsonObject) -> None:
        """Sets `--default-chat-template-kwargs`. Raises `StartupError` if a plain chat fails with them."""
        if self.templates is None:
            raise StartupError("--default-chat-template-kwargs needs a tokenizer and a chat template")
        conversation = Conversation(messages=[Message(role="user", content="Hello")])
        try:
            render_conversation(conversation, self.templates, self.dialect, MediaMarks([]), variables)
        except RequestError as error:
            raise StartupError(f"--default-chat-template-kwargs: {error}") from None
        self._default_variables = variables

    def media_parts(self, request: PrepareRequest) -> list[MediaPart]:
        """The request's images and videos, once it is known that the model can read them."""
        parts = find_media(request.conversation)
        has_tower = request.target.accepts_media or not request.HasField("target")
        known = self.tokenizer.special_ids if self.tokenizer else {}
        for part in parts:
            if part.kind not in self._placeholders or not has_tower:
                readable = "text and images" if self._placeholders and has_tower else "text"
                raise invalid(part.param, f"cannot be used: this model reads only {readable}, not {part.kind}s")
            if missing := [token for token in self._media_tokens if token not in known]:
                raise invalid(part.param, f"cannot be used: the checkpoint's tokenizer has no {missing[0]} token")
        return parts

    def prepare(self, request: PrepareRequest) -> PreparedPrompt:
        """Renders, tokenizes and hashes a prompt. Web URLs among `media_parts` must have been fetched."""
        param = "messages" if request.HasField("conversation") else "prompt"
        target = request.target if request.HasField("target") else None
        root = _root_hash(target) if target else b""
        if request.HasField("token_ids"):
            if target:
                _check_length(len(request.token_ids.ids), target, param)
            token_ids, prepared = np.array(request.token_ids.ids[:], dtype="<u4"), text_rules(request)
        else:
            marks = MediaMarks(self.media_parts(request))
            text, prepared = self._text_and_rules(request, marks, param)
            placed: list[tuple[MediaPart, Item]] = []
            if marks.shown:
                text, placed = self._with_media(text, marks.shown, request)
            items = [item for _, item in placed]
            try:
                token_ids = self._tokenize(text, request, root).view("<u4")
            except TooManyTokens as excess:
                if target is None:
                    raise too_large(param, limits.TOKENIZED) from None
                count = excess.count + sum(item.num_runs * (item.run_length - 1) for item in items)
                raise overflow(target.max_model_len, count, param, excess.is_estimate) from None
            if items:
                token_ids, run_starts = placeholders.repeat_placeholders(token_ids, self._placeholder_ids(), items)
                if target:
                    placeholders.attach_items(prepared, placed, run_starts)
        if target is None:
            return PreparedPrompt(token_ids=token_ids.tobytes())
        _check_length(len(token_ids), target, param)
        if (largest := int(token_ids.max())) >= target.vocab_size:
            raise invalid(param, f"has token id {largest}, but the model's ids are below {target.vocab_size}")
        hashes = hash_blocks(root, token_ids.data, placeholders.media_spans(prepared.media))
        prepared.token_ids, prepared.block_hashes = token_ids.tobytes(), b"".join(hashes)
        return prepared

    def cached_pixels(self, digest: bytes) -> bytes:
        """A media item's pixels, or b"" if they are not in the cache."""
        return (self._media and self._media.pixels.get(digest)) or b""

    def read_pixels(self, part: MediaPart, target: PromptTarget, digest: bytes) -> bytes:
        """The pixels of one of the part's items, or b"" if it has none with this digest."""
        assert self._media is not None
        (planned,) = self._media.plan([part], tenant := _root_hash(target))
        items = self._media.decode(planned, tenant).items
        return next((item.pixels for item in items if item.digest == digest), b"")

    def _text_and_rules(self, request: PrepareRequest, marks: MediaMarks, param: str) -> tuple[str, PreparedPrompt]:
        if request.WhichOneof("prompt") is None:
            raise invalid("prompt", "is required")
        if self.tokenizer is None or self.templates is None:
            raise invalid(param, "cannot be tokenized, since the checkpoint has no tokenizer.json; send token ids")
        if not request.HasField("conversation"):
            return self.tokenizer.trust(request.text), text_rules(request)
        conversation = request.conversation
        has_open_turn = adds_generation_prompt(conversation) or conversation.continue_final_message
        if request.HasField("target") and not has_open_turn:
            raise invalid("add_generation_prompt", "can be false only to tokenize, or with continue_final_message")
        with tracing.span("template", {"farspan.messages": len(conversation.messages)}):
            prompt = render_conversation(conversation, self.templates, self.dialect, marks, self._default_variables)
            marker_ids = self._marker_ids[prompt.dialect.name] if prompt.dialect else []
            return prompt.text, chat_rules(request, prompt.dialect, prompt, marker_ids)

    def _with_media(
        self,
        text: str,
        parts: Sequence[MediaPart],
        request: PrepareRequest,
    ) -> tuple[str, list[tuple[MediaPart, Item]]]:
        """`text` with each part's markup in place of its placeholder, and the items that the markup stands for."""
        assert self._media is not None and self.tokenizer is not None
        trust, target = self.tokenizer.trust, request.target if request.HasField("target") else None
        tenant = _root_hash(target) if target else None
        stand_ins = {kind: trust(token) for kind, token in self._placeholders.items()}
        first, *after = placeholders.split_at_placeholders(text, parts, stand_ins)
        with tracing.span("media", {"farspan.media.files": len(parts)}) as span:
            planned = self._media.plan(parts, tenant)
            num_tokens = sum(each.cost.num_tokens for each in planned)
            span.set({"farspan.media.tokens": num_tokens, "farspan.media.cached": sum(not p.plan for p in planned)})
            if target and num_tokens >= target.max_model_len:
                num_tokens += round(len(text) * self.tokenizer.tokens_per_char(text))
                raise overflow(target.max_model_len, num_tokens, "messages", is_estimate=True)
            expansions = list(self._media.expand(planned, tenant, request.defers_pixels))
        rest = (trust(expansion.markup) + piece for expansion, piece in zip(expansions, after, strict=True))
        placed = [(part, item) for part, it in zip(parts, expansions, strict=True) for item in it.items]
        return first + "".join(rest), placed

    def _placeholder_ids(self) -> list[int]:
        assert self.tokenizer is not None
        return [self.tokenizer.special_ids[token] for token in self._placeholders.values()]

    def _tokenize(self, text: str, request: PrepareRequest, root: bytes) -> NDArray[np.int32]:
        assert self.tokenizer is not None
        has_target, is_chat = request.HasField("target"), request.HasField("conversation")
        limit = request.target.max_model_len if has_target else limits.TOKENIZED.maximum
        with tracing.span("tokenize", {"farspan.characters": len(text)}):
            if has_target and is_chat:  # with no target there is no tenant to keep pieces for
                return self._pieces.encode(text, root, limit)
            if estimate := self.tokenizer.estimate_if_over(text, limit):
                raise TooManyTokens(estimate, is_estimate=True)
            token_ids = self.tokenizer.encode(text, add_bos=not (is_chat or request.omit_special_tokens))
        if not has_target and len(token_ids) > limit:
            raise TooManyTokens(len(token_ids), is_estimate=False)
        return token_ids


def _root_hash(target: PromptTarget) -> bytes:
    return root_hash(target.model_identity, target.cache_salt)


def _check_length(num_tokens: int, target: PromptTarget, param: str) -> None:
    if num_tokens == 0:
        raise invalid(param, "must not be empty")
    if num_tokens >= target.max_model_len:
        raise overflow(target.max_model_len, num_tokens, param)
