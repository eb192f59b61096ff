"""The body of a Responses request, as far as it is read."""

from typing import Any, Literal

from msgspec import Struct

from farspan.services.gateway.http.translation import Int64, Tagged


class Text(Tagged, tag="input_text"):
    text: str


class OutputText(Text, tag="output_text"):
    pass


class Refusal(Tagged, tag="refusal"):
    refusal: str


class Image(Tagged, tag="input_image"):
    image_url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


Part = Text | OutputText | Refusal | Image


class Message(Tagged, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part]


class Thought(Struct):
    text: str


class Reasoning(Tagged, tag="reasoning"):
    content: list[Thought] | None = None
    summary: list[Thought] | None = None


class FunctionCall(Tagged, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(Tagged, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class CallOutput(Tagged, tag="function_call_output"):
    call_id: str
    output: str | list[Part]


class CustomCallOutput(CallOutput, tag="custom_tool_call_output"):
    pass


class AdditionalTools(Tagged, tag="additional_tools"):
    tools: list[dict[str, Any]]


Item = Message | Reasoning | FunctionCall | CustomCall | CallOutput | CustomCallOutput | AdditionalTools


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomFormat(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Custom(Struct):
    name: str
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(Struct):
    name: str
    tools: list[dict[str, Any]]
    description: str | None = None


class NamedFunction(Tagged, tag="function"):
    name: str
    namespace: str | None = None


class NamedCustom(NamedFunction, tag="custom"):
    pass


class AllowedTools(Tagged, tag="allowed_tools"):
    tools: list[dict[str, Any]]
    mode: Literal["auto", "required"] = "auto"


class ReasoningConfig(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class Request(Struct):
    input: str | list[Item]
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None  # each is read once its type is known
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | NamedCustom | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    max_output_tokens: Int64 | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int64 | None = None
    seed: Int64 | None = None
    stream: bool | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None
    priority: Int64 | None = None
    chat_template_kwargs: dict[str, Any] | None = None
