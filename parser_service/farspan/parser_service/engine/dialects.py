"""The dialects, with their aliases and variants."""

import re
from functools import lru_cache

from farspan.parser_service.engine.dialect import Dialect
from farspan.parser_service.engine.harmony import Harmony
from farspan.parser_service.engine.syntax.bare_json import BareJson
from farspan.parser_service.engine.syntax.braces import Braces
from farspan.parser_service.engine.syntax.elements import Elements
from farspan.parser_service.engine.syntax.json_calls import JsonList, JsonObjects
from farspan.parser_service.engine.syntax.key_value import KeyValue
from farspan.parser_service.engine.syntax.key_value_list import KeyValueList
from farspan.parser_service.engine.syntax.named_json import NamedJson
from farspan.parser_service.engine.syntax.tagged import FunctionLines, Functions, Tagged

__all__ = ["ALIASES", "DIALECTS", "Dialect", "dialects_for", "get_dialect"]

_THINK = ("<think>", "</think>")
_INVOKES = Tagged("<minimax:tool_call>", "<invoke name=", "<parameter name=", "</invoke>", name_quote='"', newline="\n")
_THINKING_GRANITE = Dialect("granite:think", JsonList(), *_THINK, other_think_closers=("<response>", "</response>"))
_SUFFIX = ":[a-z0-9_.-]{1,32}"


@lru_cache(16)
def _hy_v3(suffix: str) -> Dialect:
    return Dialect(f"hy_v3{suffix}", KeyValueList(suffix), f"<think{suffix}>", f"</think{suffix}>")


DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect("minimax_m3", Elements(), "<mm:think>", "</mm:think>"),
        Dialect("minimax_m2", _INVOKES, *_THINK),
        Dialect("glm", KeyValue(), *_THINK),
        Dialect(
            "gemma4",
            Braces(),
            "<|channel>thought\n",
            "<channel|>",
            ("<|channel>thought", "<|channel>"),
            stop_tokens=("<|tool_response>",),
        ),
        Dialect("mimo", Functions(), *_THINK),  # before qwen3_xml, which reads most of its calls too
        Dialect("qwen3_xml", FunctionLines(), *_THINK),
        Dialect("hermes", JsonObjects(), *_THINK),
        Dialect("granite", JsonList(), when_thinking=_THINKING_GRANITE),
        Harmony(),
        Dialect("llama3_json", BareJson(), stop_tokens=("<|eom_id|>",)),
        Dialect("mistral", NamedJson(), "[THINK]", "[/THINK]"),
        _hy_v3(""),
    )
}

ALIASES = {"glm45": "glm", "glm47": "glm", "qwen3_coder": "qwen3_xml", "qwen3_json": "hermes"}
ALIASES |= {"openai_gptoss": "openai", "llama4_json": "llama3_json"}


def get_dialect(name: str) -> Dialect:
    """The dialect with this name or alias, or a variant of one."""
    if isinstance(name, str):
        if dialect := DIALECTS.get(ALIASES.get(name, name)):
            return dialect
        if name == _THINKING_GRANITE.name:
            return _THINKING_GRANITE
        if found := re.fullmatch(f"hy_v3({_SUFFIX})", name):
            return _hy_v3(found[1])
    raise ValueError(f"unknown dialect {name!r:.200}: choose from {', '.join([*DIALECTS, *ALIASES])}")


def dialects_for(text: str) -> list[Dialect]:
    """Every dialect, in the variant that `text` would be in."""
    found = re.search(f"<tool_calls({_SUFFIX})>", text)
    return [_hy_v3(found[1]) if found and name == "hy_v3" else dialect for name, dialect in DIALECTS.items()]
