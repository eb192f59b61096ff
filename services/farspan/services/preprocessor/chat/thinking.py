"""Passes a request's thinking mode to the template, and finds whether the prompt then leaves reasoning open."""

from dataclasses import dataclass

from farspan.parser_service.engine.dialects import Dialect
from farspan.protos.v1 import inference_pb2 as pb
from farspan.rpc.errors import invalid
from farspan.services.api.openai_json import THINKING_MODES
from farspan.services.preprocessor.chat.template import ChatTemplate, JsonObject
from farspan.services.preprocessor.grammars.reply import Reasoning

_NAMES = {number: name for name, number in THINKING_MODES.items()}


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    """A rendered conversation, and where in the assistant's turn it ends."""

    text: str
    reasoning: Reasoning
    has_content: bool = False  # the answer has begun


def with_thinking_mode(variables: JsonObject, mode: pb.ThinkingMode.ValueType) -> JsonObject:
    """`variables` with `thinking_mode` (MiniMax M3) and `enable_thinking` (most others) in agreement."""
    rest = dict(variables)
    name, switch = rest.pop("thinking_mode", None), rest.pop("enable_thinking", None)
    if name not in (None, *THINKING_MODES):
        raise invalid("chat_template_kwargs.thinking_mode", "must be enabled, disabled or adaptive")
    if not isinstance(switch, bool | None):
        raise invalid("chat_template_kwargs.enable_thinking", "must be true or false")
    if mode and mode not in _NAMES:
        raise invalid("thinking_mode", f"has the unknown value {mode}")
    name = name or (_NAMES.get(mode) if switch is None else "enabled" if switch else "disabled")
    if name:
        rest["thinking_mode"] = name
    if name in ("enabled", "disabled"):
        rest["enable_thinking"] = name == "enabled"
    return rest


def reasoning_after(prompt: str, template: ChatTemplate, dialect: Dialect | None) -> Reasoning:
    ending = template.ending(prompt)
    if dialect is None or not dialect.think_closer or ending.rstrip().endswith(dialect.think_closer):
        return Reasoning.NONE
    if dialect.opens_reasoning(ending):
        return Reasoning.OPEN
    return Reasoning.OPTIONAL if dialect.think_closer in template.source else Reasoning.NONE
