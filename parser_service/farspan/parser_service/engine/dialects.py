"""The dialects, their aliases, and detection of a checkpoint's dialect."""

from farspan.parser_service.engine.dialect import Dialect
from farspan.parser_service.engine.syntax.braces import Braces
from farspan.parser_service.engine.syntax.elements import NAMESPACE, Elements
from farspan.parser_service.engine.syntax.json_calls import JsonList, JsonObjects
from farspan.parser_service.engine.syntax.key_value import KeyValue
from farspan.parser_service.engine.syntax.tagged import FunctionLines, Functions, Tagged

__all__ = ["ALIASES", "DIALECTS", "Dialect", "detect_dialect", "get_dialect"]

_THINK = ("<think>", "</think>")
_INVOKES = Tagged("<minimax:tool_call>", "<invoke name=", "<parameter name=", "</invoke>", name_quote='"', newline="\n")

DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect("minimax_m3", Elements(), "<mm:think>", "</mm:think>"),
        Dialect("minimax_m2", _INVOKES, *_THINK),
        Dialect("glm", KeyValue(), *_THINK),
        Dialect("gemma4", Braces(), "<|channel>thought\n", "<channel|>", ("<|channel>thought", "<|channel>")),
        Dialect("qwen3_xml", FunctionLines(), *_THINK),
        Dialect("mimo", Functions(), *_THINK),
        Dialect("hermes", JsonObjects(), *_THINK),
        Dialect("granite", JsonList()),
    )
}

ALIASES = {"glm45": "glm", "glm47": "glm", "qwen3_coder": "qwen3_xml", "qwen3_json": "hermes"}

# The first dialect whose markup all appears in the chat template. Several share `<tool_call>`, so order matters.
_TEMPLATE_SIGNS = (
    ("minimax_m3", (NAMESPACE,)),
    ("minimax_m2", ("<minimax:tool_call>",)),
    ("glm", ("<arg_key>",)),
    ("gemma4", ("<|tool_call>",)),
    ("mimo", ("<tool_call><function=", "<parameter=")),
    ("qwen3_xml", ("<function=", "<parameter=")),
    ("granite", ("<|tool_call|>",)),
    ("hermes", ("<tool_call>",)),
)

# By the start of `model_type`, for a template that shows no markup.
_MODEL_TYPES = (
    ("minimax_m3", ("minimax_m3",)),
    ("minimax_m2", ("minimax_m2",)),
    ("glm", ("glm4_moe", "glm4v_moe", "glm_moe")),
    ("gemma4", ("gemma4",)),
    ("mimo", ("mimo_v2",)),
    ("qwen3_xml", ("qwen3_5",)),
    ("hermes", ("qwen2", "qwen3", "granitemoehybrid")),
    ("granite", ("granite",)),
)


def get_dialect(name: str) -> Dialect:
    """The dialect with this name or alias."""
    dialect = DIALECTS.get(ALIASES.get(name, name)) if isinstance(name, str) else None
    if dialect is None:
        raise ValueError(f"unknown dialect {name!r:.200}: choose from {', '.join([*DIALECTS, *ALIASES])}")
    return dialect


def detect_dialect(model_type: str | None, chat_template: str | None) -> Dialect | None:
    """A checkpoint's dialect, if it is known. The template decides, since fine-tunes change it."""
    by_template = next((name for name, signs in _TEMPLATE_SIGNS if all(s in (chat_template or "") for s in signs)), "")
    by_type = next((name for name, starts in _MODEL_TYPES if (model_type or "").startswith(starts)), "")
    if (by_template, by_type) == ("qwen3_xml", "mimo"):  # the same tags, and a template may assemble its layout
        return DIALECTS[by_type]
    return DIALECTS.get(by_template or by_type)
