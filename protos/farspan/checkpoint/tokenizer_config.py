"""A checkpoint's tokenizer_config.json and special_tokens_map.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from farspan.checkpoint.files import read_json

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")


@dataclass(frozen=True, slots=True)
class TokenizerConfig:
    named_tokens: dict[str, str]  # as a chat template sees them: {"eos_token": "</s>"}
    special_tokens: frozenset[str]  # special whether or not tokenizer.json says so
    chat_template: Any  # a string, a list of named templates, or None
    tokenizer_class: str

    @classmethod
    def load(cls, folder: Path) -> Self:
        config = read_json(folder / "tokenizer_config.json")
        config = read_json(folder / "special_tokens_map.json") | {k: v for k, v in config.items() if v is not None}
        named = {role: config.get(role) for role in _ROLES}
        listed: list[Any] = []
        for key in _LISTS:
            if isinstance(config.get(key), dict):
                named |= config[key]
            elif isinstance(config.get(key), list):
                listed += config[key]
        named_tokens = {role: text for role, token in named.items() if (text := _text(token))}
        special = {*named_tokens.values(), *filter(None, map(_text, listed))}
        tokenizer_class = str(config.get("tokenizer_class") or "")
        return cls(named_tokens, frozenset(special), config.get("chat_template"), tokenizer_class)


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
