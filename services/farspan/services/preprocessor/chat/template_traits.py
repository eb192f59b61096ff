"""Finds out what a chat template leaves out, by rendering sample conversations and looking for their words."""

from dataclasses import dataclass

from farspan.services.preprocessor.chat.past_reasoning import ReasoningPlace, probe_reasoning_place
from farspan.services.preprocessor.chat.probe import EARLIER_WORD, WORD, Probe, tool, tool_round, turn
from farspan.services.preprocessor.chat.thinking import ThinkingTraits, probe_thinking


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
    needs_whole_tools: bool  # each with a description and parameters
    shows_tool_calls: bool
    takes_one_call: bool  # in each message
    needs_short_ids: bool  # nine letters and digits
    shows_tool_results: bool
    speaks_after_results: bool  # a call's content comes after its results, and ends the turn
    shows_call_ids: bool
    takes_lone_results: bool  # those that follow no call
    part_separator: str  # between the text parts of one message
    end_of_turn: str | None  # the special token that closes an assistant's turn
    reasoning_place: ReasoningPlace
    thinking: ThinkingTraits


def probe_template(probe: Probe) -> TemplateTraits:
    """The traits in prompts that list tools, or in those that do not. Templates often differ between the two."""
    template, render, shows = probe.template, probe.render, probe.shows

    def knows(role: str) -> bool:
        return role in template.literals and shows(turn(role, WORD), user)

    def shows_in_place(role: str) -> bool:
        later, question = turn(role, WORD), turn("user", EARLIER_WORD)
        samples = [[question, later], [system, question, later], [system, question, assistant, later, user]]
        if shows_tool_results:
            samples.append([user, *tool_round(result=EARLIER_WORD), later, assistant, user])
        return all(WORD in render(*sample).partition(EARLIER_WORD)[2] for sample in samples)

    def shows_both(first: str, second: str) -> bool:
        text = render(turn(first, EARLIER_WORD), turn(second, WORD), user)
        return WORD in text.partition(EARLIER_WORD)[2]

    system, user, assistant = turn("system"), turn("user"), turn("assistant")
    parts = [{"type": "text", "text": text} for text in (WORD, WORD)]
    after_answer = render(user, turn("assistant", WORD), prompt=False).partition(WORD)[2].lstrip()
    closers = probe.tokenizer.find_special(after_answer)
    shows_tool_results = shows(user, *tool_round(result=WORD))
    roles = ("system", "developer") if knows("developer") else ("system",)
    loops = [[], tool_round()] if probe.tools and shows_tool_results else [[]]
    (first, first_result), (second, second_result) = tool_round(), tool_round(argument=WORD, call_id="call67890")
    shows_tool_calls = shows(user, second, second_result)
    both = first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}
    spoken = render(user, first | {"content": WORD}, first_result | {"content": EARLIER_WORD})
    shows_tools = shows(user, tools=[tool(WORD)])
    return TemplateTraits(
        shows_user=probe.shows_strings or not probe.takes_strings or shows(system, turn("user", WORD)),
        error=probe.plain_error,
        takes_strings=probe.takes_strings,
        knows_root=knows("root"),
        knows_developer="developer" in roles,
        shows_first_system=all(shows(turn("system", WORD), user, *rest) for rest in loops),
        shows_second_system=all(shows_both(first, second) for first in roles for second in roles),
        shows_later_system=shows_in_place("system"),
        shows_later_developer="developer" in roles and shows_in_place("developer"),
        shows_tools=shows_tools,
        needs_whole_tools=shows_tools and not shows(user, tools=[{"type": "function", "function": {"name": WORD}}]),
        shows_tool_calls=shows_tool_calls,
        takes_one_call=shows_tool_calls and not shows(user, both, first_result, second_result),
        needs_short_ids=shows_tool_calls and not shows(user, *tool_round(argument=WORD, call_id="call_0123456789")),
        shows_tool_results=shows_tool_results,
        speaks_after_results=WORD in spoken.partition(EARLIER_WORD)[2],
        shows_call_ids=shows(user, *tool_round(call_id=WORD)),
        takes_lone_results=not shows_tool_results or shows(user, assistant, tool_round(result=WORD)[1]),
        part_separator="" if WORD * 2 in render(turn("user", parts)) else "\n",
        end_of_turn=closers[0] if closers and after_answer.startswith(closers[0]) else None,
        reasoning_place=probe_reasoning_place(probe),
        thinking=probe_thinking(probe),
    )
