"""Finds a checkpoint's dialect: the one that reads back a call as the chat template writes it."""

import json
from itertools import takewhile

from farspan.parser_service import ContentDelta, StreamParser, ToolCallArguments, ToolCallEnd, ToolCallStart
from farspan.parser_service.engine.dialects import DIALECTS, Dialect, dialects_for
from farspan.parser_service.events import Event
from farspan.services.preprocessor.chat.probe import EARLIER_WORD, WORD, Probe, tool_round, turn
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer

# By the start of `model_type`.
_MODEL_TYPES = (
    ("minimax_m3", ("minimax_m3",)),
    ("minimax_m2", ("minimax_m2",)),
    ("glm", ("glm4_moe", "glm4v_moe", "glm_moe")),
    ("gemma4", ("gemma4",)),
    ("mimo", ("mimo_v2",)),
    ("qwen3_xml", ("qwen3_5",)),
    ("hermes", ("qwen2", "qwen3", "granitemoehybrid")),
    ("granite", ("granite",)),
    ("openai", ("gpt_oss",)),
    ("hy_v3", ("hy_v3",)),
)


def dialect_of_model_type(model_type: str) -> Dialect | None:
    """The last resort, since a fine-tune keeps the type and may change the format."""
    return next((DIALECTS[name] for name, starts in _MODEL_TYPES if model_type.startswith(starts)), None)


def dialect_of_template(probe: Probe) -> Dialect | None:
    """`probe` lists tools."""
    question = turn("user", EARLIER_WORD)
    call, result = tool_round(argument=WORD)
    prompt = probe.render(question)
    with_call = probe.render(question, call, prompt=False)
    if WORD not in with_call:
        with_call = probe.render(question, call, result)
    if WORD not in with_call:
        return _dialect_of_instructions(prompt, probe.tokenizer)

    with_answer = probe.render(question, turn("assistant", WORD), prompt=False)
    header, called, answered = (text.rpartition(EARLIER_WORD)[2] for text in (prompt, with_call, with_answer))
    if called.startswith(header) and answered.startswith(header):
        called, answered = called.removeprefix(header), answered.removeprefix(header)
    return next((it for it in dialects_for(called) if _reads_back(it, called, answered)), None)


def _reads_back(dialect: Dialect, called: str, answered: str) -> bool:
    """Whether it gives the sample call, after no more content than the markup that an ordinary answer has too."""
    events = _parse(dialect, called)
    names = [event.name for event in events if isinstance(event, ToolCallStart)]
    ends = [event.complete for event in events if isinstance(event, ToolCallEnd)]
    if names[:1] != ["f"] or ends[:1] != [True]:
        return False
    arguments = "".join(event.text for event in events if isinstance(event, ToolCallArguments) and not event.index)
    return json.loads(arguments) == {"x": WORD} and _lead(events) in _lead(_parse(dialect, answered))


def _dialect_of_instructions(prompt: str, tokenizer: PromptTokenizer) -> Dialect | None:
    """For a template that writes no calls: the dialect that its prompt tells the model to write.

    The prompt has an example that the dialect takes for the start of a call, or names its opener's special token.
    """
    dialects = dialects_for(prompt)
    if shown := [dialect for dialect in dialects if _has_example(dialect, prompt)]:
        return next((it for it in shown if _lays_out_alike(it, prompt)), shown[0])
    special = set(tokenizer.find_special(prompt))
    named = [dialect for dialect in dialects if dialect.block_openers[0] in special]
    return named[0] if len(named) == 1 else None


def _has_example(dialect: Dialect, prompt: str) -> bool:
    opener = dialect.block_openers[0]
    return any(not _lead(_parse(dialect, opener + rest)).startswith(opener) for rest in prompt.split(opener)[1:])


def _lays_out_alike(dialect: Dialect, prompt: str) -> bool:
    """Whether the prompt has the dialect's own text up to a call's name. Some differ only in their line breaks."""
    return dialect.write_calls([(WORD, {})]).partition(WORD)[0] in prompt


def _parse(dialect: Dialect, text: str) -> list[Event]:
    parser = StreamParser(dialect.name)
    return parser.feed(text) + parser.finish()


def _lead(events: list[Event]) -> str:
    """The content before any call, without whitespace."""
    before = takewhile(lambda event: not isinstance(event, ToolCallStart), events)
    return "".join("".join(event.text for event in before if isinstance(event, ContentDelta)).split())
