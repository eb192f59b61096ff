"""Finds out what a chat template leaves out, by rendering sample conversations and looking for their words."""

from dataclasses import dataclass
from typing import Any

from farspan.services.preprocessor.chat.template import ChatTemplate, JsonObject, TemplateRefusal
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer

_WORD = "Zq7Probe9"  # nine letters and digits, which some templates demand of a call's id
_EARLIER_WORD = "Yk3Before"


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    shows_user: bool
    error: str  # what it raises on a plain user message, if anything
    takes_strings: bool  # or else a message's content must be a list of parts
    knows_root: bool
    knows_developer: bool
    shows_first_system: bool
    shows_second_system: bool  # straight after the first
    shows_later_system: bool  # after other turns, and in its place
    shows_later_developer: bool
    shows_tools: bool
    shows_tool_calls: bool
    shows_tool_results: bool
    shows_call_ids: bool
    takes_lone_results: bool  # those that follow no call
    part_separator: str  # between the text parts of one message
    end_of_turn: str | None  # the special token that closes an assistant's turn


def probe_template(template: ChatTemplate, tokenizer: PromptTokenizer, lists_tools: bool) -> TemplateTraits:
    """The traits in prompts that list tools, or in those that do not. Templates often differ between the two."""
    takes_strings = True
    usual_tools = [_tool("f")] if lists_tools else None
    errors = []

    def render(*messages: JsonObject, tools: list[JsonObject] | None = usual_tools, prompt: bool = True) -> str:
        shaped = [message if takes_strings else _with_parts(message) for message in messages]
        try:
            text = template.render(shaped, tools, add_generation_prompt=prompt)
        except TemplateRefusal as refusal:
            errors.append(str(refusal))
            return ""
        template.allow_assembled(tokenizer.find_special(text))  # the samples hold none, so the template built them
        return tokenizer.spell_out(text)

    def shows(*messages: JsonObject, tools: list[JsonObject] | None = usual_tools) -> bool:
        return _WORD.lower() in render(*messages, tools=tools).lower()

    def knows(role: str) -> bool:
        return role in template.literals and shows(_turn(role, _WORD), user)

    def shows_in_place(role: str) -> bool:
        later, question = _turn(role, _WORD), _turn("user", _EARLIER_WORD)
        samples = [[question, later], [system, question, later], [system, question, assistant, later, user]]
        if shows_tool_results:
            samples.append([user, *_tool_round(result=_EARLIER_WORD), later, assistant, user])
        return all(_WORD in render(*sample).partition(_EARLIER_WORD)[2] for sample in samples)

    def shows_both(first: str, second: str) -> bool:
        text = render(_turn(first, _EARLIER_WORD), _turn(second, _WORD), user)
        return _WORD in text.partition(_EARLIER_WORD)[2]

    system, user, assistant = _turn("system"), _turn("user"), _turn("assistant")
    parts = [{"type": "text", "text": text} for text in (_WORD, _WORD)]
    shows_string = shows(_turn("user", _WORD))
    error = "".join(errors)
    takes_strings = shows_string or not shows(_turn("user", parts))
    after_answer = render(user, _turn("assistant", _WORD), prompt=False).partition(_WORD)[2].lstrip()
    closers = tokenizer.find_special(after_answer)
    shows_tool_results = shows(user, *_tool_round(result=_WORD))
    roles = ("system", "developer") if knows("developer") else ("system",)
    return TemplateTraits(
        shows_user=shows_string or not takes_strings or shows(system, _turn("user", _WORD)),
        error=error,
        takes_strings=takes_strings,
        knows_root=knows("root"),
        knows_developer="developer" in roles,
        shows_first_system=shows(_turn("system", _WORD), user),
        shows_second_system=all(shows_both(first, second) for first in roles for second in roles),
        shows_later_system=shows_in_place("system"),
        shows_later_developer="developer" in roles and shows_in_place("developer"),
        shows_tools=shows(user, tools=[_tool(_WORD)]),
        shows_tool_calls=shows(user, *_tool_round(argument=_WORD)),
        shows_tool_results=shows_tool_results,
        shows_call_ids=shows(user, *_tool_round(call_id=_WORD)),
        takes_lone_results=not shows_tool_results or shows(user, assistant, _tool_round(result=_WORD)[1]),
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
