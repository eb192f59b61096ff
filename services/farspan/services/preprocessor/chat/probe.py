"""Renders sample conversations, from which a chat template's habits are learnt."""

from typing import Any

from farspan.services.preprocessor.chat.template import ChatTemplate, JsonObject, TemplateRefusal
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer

WORD = "Zq7Probe9"  # nine letters and digits, which some templates demand of a call's id
EARLIER_WORD = "Yk3Before"


class Probe:
    """One template, in prompts that list tools or in those that do not."""

    def __init__(self, template: ChatTemplate, tokenizer: PromptTokenizer, lists_tools: bool) -> None:
        self.template = template
        self.tokenizer = tokenizer
        self.tools = [tool("f")] if lists_tools else []
        self._errors: list[str] = []
        self.takes_strings = True
        self.shows_strings = self.shows(turn("user", WORD))
        self.plain_error = "".join(self._errors)
        self.takes_strings = self.shows_strings or not self.shows(turn("user", [{"type": "text", "text": WORD}]))

    def render(
        self,
        *messages: JsonObject,
        tools: list[JsonObject] | None = None,
        prompt: bool = True,
        variables: JsonObject | None = None,
    ) -> str:
        """The text as the model reads it, or "" if the template refuses."""
        shaped = [message if self.takes_strings else _with_parts(message) for message in messages]
        try:
            text = self.template.render(shaped, self.tools if tools is None else tools, variables, prompt)
        except TemplateRefusal as refusal:
            self._errors.append(str(refusal))
            return ""
        # The samples hold no special tokens, so the template built these.
        self.template.allow_assembled(self.tokenizer.find_special(text))
        return self.tokenizer.spell_out(text)

    def shows(self, *messages: JsonObject, tools: list[JsonObject] | None = None) -> bool:
        return WORD.lower() in self.render(*messages, tools=tools).lower()


def turn(role: str, content: Any = "text") -> JsonObject:
    return {"role": role, "content": content}


def tool(name: str) -> JsonObject:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "does it", "parameters": parameters}}


def tool_round(argument: str = "x", result: str = "y", call_id: str = "call12345") -> list[JsonObject]:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"x": argument}}}
    return [turn("assistant", "") | {"tool_calls": [call]}, turn("tool", result) | {"tool_call_id": call_id}]


def _with_parts(message: JsonObject) -> JsonObject:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
