"""Turns a model's output into text, reasoning and tool calls as it arrives."""

from farspan.parser_service.events import (
    ContentDelta,
    ReasoningDelta,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from farspan.parser_service.stream_parser import StreamParser

__all__ = ["ContentDelta", "ReasoningDelta", "StreamParser", "ToolCallArguments", "ToolCallEnd", "ToolCallStart"]
