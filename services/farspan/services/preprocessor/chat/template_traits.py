"""Finds out what a chat template leaves out, by rendering sample conversations and looking for their words."""

from dataclasses import dataclass
from typing import Any

from farspan.services.preprocessor.chat.template import ChatTemplate, JsonObject, TemplateRefusal
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer

_WORD = "Zq7Probe9"  # nine letters and digits, which some templates demand of a call's id


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    takes_strings: bool  # or else a message's content must be a list of parts
    knows_root: bool
    knows_developer: bool
    shows_first_system: bool
    shows_later_system: bool
    shows_tools: bool
    shows_tool_calls: bool
    shows_tool_results: bool
    shows_call_ids: bool
    part_separator: str  # between the text parts of one message
    end_of_turn: str | None  # the special token that closes an assistant's turn


def probe_template(template: ChatTemplate, tokenizer: PromptTokenizer) -> TemplateTraits:
    takes_strings = True

    def render(*messages: JsonObject, tools: list[JsonObject] | None = None, prompt: bool = True) -> str:
        shaped = [message if takes_strings else _with_parts(message) for message in messages]
        try:
            text = template.render(shaped, tools, add_generation_prompt=prompt)
        except TemplateRefusal:
            return ""
        template.allow_assembled(tokenizer.find_special(text))  # the samples hold none, so the template built them
        return tokenizer.spell_out(text)

    def shows(*messages: JsonObject, tools: list[JsonObject] | None = None) -> bool:
        return _WORD in render(*messages, tools=tools)

    def knows(role: str) -> bool:
        return role in template.literals and shows(_turn(role, _WORD), user)

    user, assistant = _turn("user"), _turn("assistant")
    parts = [{"type": "text", "text": text} for text in (_WORD, _WORD)]
    takes_strings = shows(_turn("user", _WORD)) or not shows(_turn("user", parts))
    after_answer = render(user, _turn("assistant", _WORD), prompt=False).partition(_WORD)[2].lstrip()
    closers = tokenizer.find_special(after_answer)
    return TemplateTraits(
        takes_strings=takes_strings,
        knows_root=knows("root"),
        knows_developer=knows("developer"),
        shows_first_system=shows(_turn("system", _WORD), user),
        shows_later_system=shows(_turn("system"), user, assistant, _turn("system", _WORD), user),
        shows_tools=shows(user, tools=[_tool(_WORD)]),
        shows_tool_calls=shows(user, *_tool_round(argument=_WORD), tools=[_tool("f")]),
        shows_tool_results=shows(user, *_tool_round(result=_WORD), tools=[_tool("f")]),
        shows_call_ids=shows(user, *_tool_round(call_id=_WORD), tools=[_tool("f")]),
        part_separator="" if _WORD * 2 in render(_turn("user", parts)) else "\n",
        end_of_turn=closers[0] if closers and after_answer.startswith(closers[0]) else None,
    )


def _turn(role: str, content: Any = "text") -> JsonObject:
    return {"role": role, "content": content}


def _with_parts(message: JsonObject) -> JsonObject:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _tool(name: str) -> JsonObject:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "does it", "parameters": parameters}}


def _tool_round(argument: str = "x", result: str = "y", call_id: str = "call12345") -> list[JsonObject]:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"x": argument}}}
    return [_turn("assistant", "") | {"tool_calls": [call]}, _turn("tool", result) | {"tool_call_id": call_id}]
