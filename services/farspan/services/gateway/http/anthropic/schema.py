"""The body of a Messages request, as far as it is read."""

from typing import Any, Literal

from msgspec import Struct

from farspan.services.gateway.http.translation import Int64, Tagged


class Text(Tagged, tag="text"):
    text: str


class Base64Source(Tagged, tag="base64"):
    data: str


class UrlSource(Tagged, tag="url"):
    url: str


class Image(Tagged, tag="image"):
    source: Base64Source | UrlSource


class TextSource(Tagged, tag="text"):
    data: str


class ContentSource(Tagged, tag="content"):
    content: str | list[Text | Image]


class Document(Tagged, tag="document"):
    source: TextSource | ContentSource | Base64Source | UrlSource
    title: str | None = None
    context: str | None = None


class SearchResult(Tagged, tag="search_result"):
    source: str
    title: str
    content: list[Text]


class ToolReference(Tagged, tag="tool_reference"):
    tool_name: str


Input = Text | Image | Document | SearchResult | ToolReference


class ToolResult(Tagged, tag="tool_result"):
    tool_use_id: str
    content: str | list[Input] | None = None
    is_error: bool | None = None


class ToolUse(Tagged, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class Thinking(Tagged, tag="thinking"):
    thinking: str


class RedactedThinking(Tagged, tag="redacted_thinking"):
    pass


Block = Input | ToolResult | ToolUse | Thinking | RedactedThinking


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Int64 | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Literal["minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Prompt(Struct, kw_only=True):
    """All that `count_tokens` reads."""

    messages: list[Message]
    system: str | list[Text] | None = None
    tools: list[dict[str, Any]] | None = None  # each is read once its type is known
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Request(Prompt, kw_only=True):
    max_tokens: Int64
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int64 | None = None
    seed: Int64 | None = None
    cache_salt: str | None = None
    priority: Int64 | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format
