"""Passes a request's thinking mode and effort to the template, and finds whether reasoning is then open."""

from dataclasses import dataclass

from farspan.parser_service.engine.dialects import Dialect
from farspan.parser_service.engine.harmony import NEXT_MESSAGE, Harmony
from farspan.protos.v1 import inference_pb2 as pb
from farspan.rpc.errors import invalid
from farspan.services.api.openai_json import EFFORTS, THINKING_MODES
from farspan.services.preprocessor.chat.probe import Probe, turn
from farspan.services.preprocessor.chat.template import ChatTemplate, JsonObject
from farspan.services.preprocessor.grammars.reply import Reasoning

EFFORT = "reasoning_effort"

_NAMES = {number: name for name, number in THINKING_MODES.items()}


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    """A rendered conversation, and where in the assistant's turn it ends."""

    text: str
    reasoning: Reasoning
    has_content: bool = False  # the answer has begun
    dialect: Dialect | None = None  # of the reply, which may be a variant of the checkpoint's


@dataclass(frozen=True, slots=True)
class ThinkingTraits:
    """How a template is told whether to reason."""

    has_switch: bool  # `enable_thinking` or `thinking_mode`
    reads_thinking: bool  # `thinking`, in their place
    ignores_thinking: frozenset[bool]  # in conversations that start with a system message (true), or that do not
    off_effort: str  # the level of effort that turns reasoning off, if nothing else does
    is_off_by_default: bool  # that level is the default


@dataclass(frozen=True, slots=True)
class _Family:
    """What a family's templates do not show of themselves."""

    levels: tuple[str, ...] = ()  # of effort, that the model knows, in ascending order
    to_skip: str = ""  # added to the prompt where the template has no way to turn reasoning off
    to_start: str = ""  # or on


_FAMILIES = {
    "openai": _Family(("low", "medium", "high"), to_skip=Harmony.think_opener + NEXT_MESSAGE),
    "hy_v3": _Family(("low", "high")),
    "mistral": _Family(("high",), to_skip="[THINK][/THINK]", to_start="[THINK]"),
}


def probe_thinking(probe: Probe) -> ThinkingTraits:
    names, user = probe.template.names, turn("user")

    def render(**variables: object) -> str:
        return probe.render(user, variables=variables)

    def obeys_thinking(*messages: JsonObject, tools: list[JsonObject] | None = None) -> bool:
        return len({probe.render(*messages, tools=tools, variables={"thinking": it}) for it in (False, True)}) > 1

    has_switch = bool(names & {"enable_thinking", "thinking_mode"})
    reads_thinking = not has_switch and "thinking" in names and obeys_thinking(user, tools=[])
    samples = {False: [user], True: [turn("system"), user]} if reads_thinking else {}
    offs = ("no_think", "none") if EFFORT in names and not has_switch else ()
    off = next((it for it in offs if it in probe.template.literals and render(reasoning_effort=it)), "")
    return ThinkingTraits(
        has_switch=has_switch,
        reads_thinking=reads_thinking,
        ignores_thinking=frozenset(has_system for has_system, it in samples.items() if not obeys_thinking(*it)),
        off_effort=off,
        is_off_by_default=bool(off) and render() == render(reasoning_effort=off),
    )


def with_thinking(
    variables: JsonObject,
    conversation: pb.Conversation,
    template: ChatTemplate,
    traits: ThinkingTraits,
    dialect: Dialect | None,
) -> JsonObject:
    """`variables` with the request's thinking mode and effort, in the template's terms. Those already there win."""
    effort, mode = conversation.reasoning_effort, conversation.thinking_mode
    levels = _family(dialect).levels
    if effort and effort in ("none", traits.off_effort):
        effort, mode = "", mode or pb.THINKING_MODE_DISABLED
    elif effort and (levels or EFFORT not in template.names):
        if effort not in EFFORTS:
            raise invalid(EFFORT, f"must be one of {', '.join(EFFORTS)} for this model, not {effort!r:.40}")
        effort, mode = _nearest(effort, levels), mode or pb.THINKING_MODE_ENABLED

    variables = _with_thinking_mode(variables, mode)
    is_on = variables.get("enable_thinking")
    if is_on is False and (traits.off_effort or _family(dialect).to_skip):
        effort = traits.off_effort or levels[0]
    elif is_on and traits.is_off_by_default:
        effort = effort or "high"
    if effort:
        variables.setdefault(EFFORT, effort)

    if traits.reads_thinking and is_on is not None and "thinking" not in variables:
        has_system = conversation.messages[0].role in ("system", "developer", "root")
        if is_on and has_system in traits.ignores_thinking:
            raise invalid(
                EFFORT if conversation.reasoning_effort else "thinking_mode",
                "cannot turn thinking on: this model's chat template has none with "
                + ("a system message" if False not in traits.ignores_thinking else "tools"),
            )
        variables["thinking"] = is_on
    return variables


def with_reasoning_set(
    prompt: str, variables: JsonObject, template: ChatTemplate, traits: ThinkingTraits, dialect: Dialect | None
) -> str:
    """A generation prompt with its reasoning closed or opened, if the request asks and the template has not done it."""
    is_on, reasoning = variables.get("enable_thinking"), reasoning_after(prompt, template, dialect)
    if dialect and is_on is False and reasoning is Reasoning.OPEN:
        return prompt + template.trust(dialect.think_closer)
    if is_on is None or reasoning is not Reasoning.OPTIONAL or traits.has_switch or traits.off_effort:
        return prompt
    return prompt + template.trust(_family(dialect).to_start if is_on else _family(dialect).to_skip)


def _family(dialect: Dialect | None) -> _Family:
    return _FAMILIES.get(dialect.family if dialect else "", _Family())


def _nearest(effort: str, levels: tuple[str, ...]) -> str:
    """The lowest of `levels` that is not below `effort`, or else the highest. With no levels, `effort` itself."""
    order = list(EFFORTS)
    return next((it for it in levels if order.index(it) >= order.index(effort)), levels[-1] if levels else effort)


def _with_thinking_mode(variables: JsonObject, mode: pb.ThinkingMode.ValueType) -> JsonObject:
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
    if dialect is None or dialect.ends_in_answer(ending):
        return Reasoning.NONE
    if dialect.opens_reasoning(ending):
        return Reasoning.OPEN
    return Reasoning.OPTIONAL if dialect.think_closer in template.source else Reasoning.NONE
