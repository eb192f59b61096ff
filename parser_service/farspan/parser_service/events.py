"""What a `StreamParser` reports. Every delta makes an event, so the classes are not frozen: that is slower."""

from dataclasses import dataclass


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class ContentDelta:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    """The start of a call. Calls are numbered from 0, and each one ends before anything else is reported."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class ToolCallArguments:
    """The next piece of a call's arguments. The pieces of a complete call join into a JSON object."""

    index: int
    text: str


@dataclass(slots=True)
class ToolCallEnd:
    """The end of a call. `complete` is false if it was cut off or malformed; such a call should not be run."""

    index: int
    complete: bool


Event = ReasoningDelta | ContentDelta | ToolCallStart | ToolCallArguments | ToolCallEnd
