"""`--default-chat-template-kwargs`: template variables for the requests that do not set them."""

from farspan.protos.v1.inference_pb2 import THINKING_MODE_DISABLED, Conversation
from farspan.services.preprocessor.chat.template import JsonObject
from farspan.services.preprocessor.chat.thinking import EFFORT

_SWITCHES = frozenset({"enable_thinking", "thinking_mode", "thinking"})


def with_defaults(variables: JsonObject, defaults: JsonObject, conversation: Conversation) -> JsonObject:
    """A request's variables over the defaults. What it says of thinking wins, in whichever field it says it."""
    overruled: set[str] = set()
    switches = [variables[name] for name in _SWITCHES if variables.get(name) is not None]
    if switches or conversation.thinking_mode or conversation.reasoning_effort or variables.get(EFFORT):
        overruled |= _SWITCHES
    is_off = conversation.thinking_mode == THINKING_MODE_DISABLED or False in switches or "disabled" in switches
    if is_off or conversation.reasoning_effort:
        overruled.add(EFFORT)
    kept = {name: value for name, value in defaults.items() if name not in overruled}
    return kept | {name: value for name, value in variables.items() if value is not None or name not in kept}
