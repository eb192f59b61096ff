"""Passes a request's thinking mode to the template, under both variable names that templates use."""

from farspan.protos.v1 import inference_pb2 as pb
from farspan.rpc.errors import invalid
from farspan.services.api.openai_json import THINKING_MODES
from farspan.services.preprocessor.chat.template import JsonObject

_NAMES = {number: name for name, number in THINKING_MODES.items()}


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
