"""Turns a prompt of any kind into checked token ids and block hashes."""

from collections.abc import Iterable
from pathlib import Path

import grpc
import numpy as np
from numpy.typing import NDArray

from farspan.kv_store.block_hash import hash_blocks, root_hash
from farspan.parser_service.dialects import Dialect, detect_dialect
from farspan.protos.v1.inference_pb2 import Conversation
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt, PrepareRequest, PromptTarget
from farspan.rpc.checkpoint import read_json
from farspan.rpc.errors import RequestError, invalid
from farspan.rpc.tokenizer_config import TokenizerConfig
from farspan.services.preprocessor.chat import render_conversation, shows_tools
from farspan.services.preprocessor.grammars.reply import Reasoning
from farspan.services.preprocessor.output_rules import chat_rules, text_rules
from farspan.services.preprocessor.template import ChatTemplate, read_template_sources
from farspan.services.preprocessor.template_traits import TemplateTraits, probe_template
from farspan.services.preprocessor.tokenizer import PromptTokenizer

MAX_TOKENIZE_TOKENS = 1 << 21


class PromptBuilder:
    """One checkpoint's tokenizer and chat template. Safe to use from several threads."""

    def __init__(
        self,
        folder: Path,
        eos_ids: Iterable[int] = (),
        chat_template_path: str | None = None,
        dialect: Dialect | None = None,
    ) -> None:
        """`dialect` overrides the one that the checkpoint shows."""
        self.dialect = dialect
        self.eos_ids = set(eos_ids)
        self.tokenizer: PromptTokenizer | None = None
        self._templates: dict[str, tuple[ChatTemplate, TemplateTraits]] = {}
        if not (folder / "tokenizer.json").exists():
            return
        config = TokenizerConfig.load(folder)
        self.tokenizer = tokenizer = PromptTokenizer(folder / "tokenizer.json", config, self.eos_ids)
        enders = [config.named_tokens.get("eos_token")]
        for name, source in read_template_sources(folder, config, chat_template_path).items():
            template = ChatTemplate(source, tokenizer, config.named_tokens)
            traits = probe_template(template, tokenizer)
            self._templates[name] = template, traits
            enders.append(traits.end_of_turn)
        self.eos_ids |= {tokenizer.special_ids[text] for text in enders if text in tokenizer.special_ids}
        sources = "".join(template.source for template, _ in self._templates.values())
        self.dialect = dialect = dialect or detect_dialect(
            str(read_json(folder / "config.json").get("model_type")), sources
        )
        self._marker_ids = sorted(
            i for text, i in tokenizer.special_ids.items() if dialect and dialect.keeps_token(text)
        )

    def prepare(self, request: PrepareRequest) -> PreparedPrompt:
        param = "messages" if request.HasField("conversation") else "prompt"
        target = request.target if request.HasField("target") else None
        if request.HasField("token_ids"):
            if target:
                _check_length(len(request.token_ids.ids), target, param)
            token_ids, prepared = np.array(request.token_ids.ids[:], dtype="<u4"), text_rules(request)
        else:
            text, prepared = self._text_and_rules(request, param)
            token_ids = self._tokenize(text, target, param).view("<u4")
        if target is None:
            return PreparedPrompt(token_ids=token_ids.tobytes())
        _check_length(len(token_ids), target, param)
        if (largest := int(token_ids.max())) >= target.vocab_size:
            raise invalid(param, f"has token id {largest}, but the model's ids are below {target.vocab_size}")
        hashes = hash_blocks(root_hash(target.model_identity, target.cache_salt), token_ids.data)
        prepared.token_ids, prepared.block_hashes = token_ids.tobytes(), b"".join(hashes)
        return prepared

    def _text_and_rules(self, request: PrepareRequest, param: str) -> tuple[str, PreparedPrompt]:
        if request.WhichOneof("prompt") is None:
            raise invalid("prompt", "is required")
        if self.tokenizer is None:
            raise invalid(param, "cannot be tokenized, since the checkpoint has no tokenizer.json; send token ids")
        if not request.HasField("conversation"):
            return self.tokenizer.trust(request.text), text_rules(request)
        template, traits = self._template_for(request.conversation)
        text = render_conversation(request.conversation, template, traits, self.dialect)
        return text, chat_rules(request, self.dialect, self._reasoning_after(text, template), self._marker_ids)

    def _reasoning_after(self, prompt: str, template: ChatTemplate) -> Reasoning:
        dialect, ending = self.dialect, template.ending(prompt)
        if dialect is None or not dialect.think_closer or ending.rstrip().endswith(dialect.think_closer):
            return Reasoning.NONE
        if dialect.opens_reasoning(ending):
            return Reasoning.OPEN
        return Reasoning.OPTIONAL if dialect.think_closer in template.source else Reasoning.NONE

    def _tokenize(self, text: str, target: PromptTarget | None, param: str) -> NDArray[np.int32]:
        assert self.tokenizer is not None
        limit = target.max_model_len if target else MAX_TOKENIZE_TOKENS
        if self.tokenizer.surely_exceeds(text, limit):
            raise _overflow(limit, f"more than {limit}", param) if target else invalid(param, f"is over {limit} tokens")
        try:
            return self.tokenizer.encode(text, add_bos=param == "prompt")
        except TypeError:  # how the library refuses a string that is not Unicode
            raise invalid(param, "has JSON with a lone surrogate in it") from None

    def _template_for(self, conversation: Conversation) -> tuple[ChatTemplate, TemplateTraits]:
        found = (self._templates.get("tool_use") if shows_tools(conversation) else None) or self._templates.get(
            "default"
        )
        if found is None:
            raise invalid("messages", "cannot be used: the checkpoint has no chat template (see --chat-template)")
        return found


def _check_length(num_tokens: int, target: PromptTarget, param: str) -> None:
    if num_tokens == 0:
        raise invalid(param, "must not be empty")
    if num_tokens >= target.max_model_len:
        raise _overflow(target.max_model_len, str(num_tokens), param)


def _overflow(max_model_len: int, count: str, param: str) -> RequestError:
    # Agents shorten their history only when they recognise the first sentence or the reason.
    message = (
        f"This model's maximum context length is {max_model_len} tokens. "
        f"However, your prompt has {count} tokens, which leaves no room for a reply. Please shorten it."
    )
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, param, "context_length_exceeded")
