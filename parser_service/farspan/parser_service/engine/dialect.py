"""The rules that hold in every dialect: where reasoning, content and blocks of calls begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from farspan.parser_service.engine.limits import MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import NOTHING, EndOfOutput, Markers, Reader, hold_blank, match, scan
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax

_PROMPT_TAIL_CHARS = 64


@dataclass(frozen=True)
class Dialect:
    name: str
    syntax: Syntax
    think_opener: str = ""
    think_closer: str = ""
    short_think_openers: tuple[str, ...] = ()  # the opener with part of its label missing
    other_think_closers: tuple[str, ...] = ()  # also end reasoning, and are dropped from content
    stop_tokens: tuple[str, ...] = ()  # end a reply, whether or not the checkpoint lists them
    when_thinking: "Dialect | None" = None  # takes this one's place if the prompt asks for reasoning
    can_reason_again: bool = False  # the opener counts after the closer too

    @property
    def family(self) -> str:
        """The name without its variant, which follows a colon."""
        return self.name.partition(":")[0]

    @property
    def block_openers(self) -> tuple[str, ...]:
        return self.syntax.openers

    def keeps_token(self, token_text: str) -> bool:
        """Whether a special token is markup that the parser needs, so must not be skipped in decoding."""
        syntax = self.syntax
        markers = (self.think_opener, *self._think_closers.whole, *syntax.openers, syntax.closer, *syntax.call_openers)
        return bool(token_text) and any(token_text in marker for marker in (*markers, *syntax.tags))

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether the prompt's end opens reasoning. A marker anywhere else in it is only quoted."""
        return bool(self.think_opener) and prompt[-_PROMPT_TAIL_CHARS:].rstrip().endswith(self.think_opener.rstrip())

    def ends_in_answer(self, prompt: str) -> bool:
        """Whether the prompt's end leaves the model no place to reason."""
        return not self.think_closer or prompt[-_PROMPT_TAIL_CHARS:].rstrip().endswith(self.think_closer)

    def write_calls(self, calls: Sequence[Call]) -> str:
        """(name, arguments) pairs as the model would write them."""
        return self.syntax.write_calls(calls)

    def read(
        self, reply: Reply, tools: Toolbox | None, starts_in_content: bool, verbatim_content: bool
    ) -> Reader[None]:
        """Reads a whole reply. With no `tools`, the markup of calls is ordinary text."""
        if not starts_in_content:
            yield from self._read_lead(reply)
        if verbatim_content and not (yield from self._read_to_answer(reply, has_calls=tools is not None)):
            yield scan(NOTHING, reply.write)
        elif tools is None:
            yield from self._read_without_calls(reply)
        else:
            yield from self._read_with_calls(reply, tools, not (starts_in_content or verbatim_content))

    def _read_to_answer(self, reply: Reply, has_calls: bool) -> Reader[bool]:
        """Reads the reasoning, and returns whether the answer that follows begins with a block of calls."""
        ends = self._reasoning_ends if has_calls else self._think_closers
        blank: list[str] = []
        try:
            if (yield scan(ends, reply.write) if reply.in_reasoning else match(ends)) in self._think_closers.whole:
                reply.set_reasoning(False)
            yield hold_blank(blank)
            is_call = has_calls and bool((yield match(self._before_block)))
        except EndOfOutput as end:
            reply.write("".join(blank) + end.partial)
            raise
        reply.write("".join(blank))
        return is_call

    def _read_with_calls(self, reply: Reply, tools: Toolbox, at_start: bool) -> Reader[None]:
        syntax = self.syntax
        in_block = after_call = False
        marker = ""
        if at_start and syntax.leading_opener:
            blank, marker = yield from read_after_blank(self._leading_openers, reply)
            reply.write(blank)
        while True:
            if after_call:
                marker = yield from self._read_gap(reply)
            if not marker:
                in_block = in_block and not syntax.closer_is_adjacent
                stops = self._in_block if in_block else self._in_reasoning if reply.in_reasoning else self._in_content
                marker = yield from read_text(stops, reply)

            try:
                if marker in self._think_closers.whole:
                    reply.set_reasoning(False)
                elif marker == syntax.closer:
                    in_block = after_call = False
                elif marker in syntax.openers or not in_block:
                    in_block = after_call = yield from syntax.enter(marker, reply, tools)
                else:
                    after_call = True
                    yield from syntax.read_call(reply, tools)
            except MalformedCallError as error:
                reply.end_call(complete=False)
                yield from syntax.skip_call(error)
                in_block = after_call = True
            marker = ""

    def _read_without_calls(self, reply: Reply) -> Reader[None]:
        while True:
            yield from read_text(self._think_closers, reply)
            reply.set_reasoning(False)

    def _read_lead(self, reply: Reply) -> Reader[None]:
        """Reads the think opener, which counts only at the start of the output."""
        if not self.think_opener:
            return
        blank, opener = yield from read_after_blank(self._think_openers, reply)
        if opener:
            reply.set_reasoning(True)
        else:
            reply.write(blank)

    def _read_gap(self, reply: Reply) -> Reader[str]:
        """The marker that follows a call, or "" if text does. Whitespace before a marker is markup."""
        while True:
            blank: list[str] = []
            yield hold_blank(blank)
            marker = yield match(self._after_call)
            if not marker:
                reply.write("".join(blank))
            if marker not in self.syntax.fillers:
                return marker

    @cached_property
    def _think_openers(self) -> Markers:
        return Markers(self.think_opener, *self.short_think_openers)

    @cached_property
    def _think_closers(self) -> Markers:
        return Markers(self.think_closer, *self.other_think_closers)

    @cached_property
    def _leading_openers(self) -> Markers:
        return Markers(self.syntax.leading_opener)

    @cached_property
    def _before_block(self) -> Markers:
        return Markers(before=self.syntax.openers)

    @cached_property
    def _reasoning_ends(self) -> Markers:
        return Markers(self.think_closer, before=self.syntax.openers)

    @cached_property
    def _in_reasoning(self) -> Markers:
        return Markers(*self._think_closers.whole, *self.syntax.openers)

    @cached_property
    def _in_content(self) -> Markers:
        return Markers(*self._in_reasoning.whole, self.syntax.bare_opener)

    @cached_property
    def _in_block(self) -> Markers:
        return Markers(*self._in_content.whole, self.syntax.closer, *self.syntax.call_openers)

    @cached_property
    def _after_call(self) -> Markers:
        return Markers(*self._in_block.whole, *self.syntax.adjacent_call_openers, *self.syntax.fillers)


def read_text(stops: Markers, reply: Reply) -> Reader[str]:
    """Reads reasoning or content up to a marker. Half a marker at the end of the output is text."""
    try:
        return (yield scan(stops, reply.write))
    except EndOfOutput as end:
        reply.write(end.partial)
        raise


def read_after_blank(markers: Markers, reply: Reply) -> Reader[tuple[str, str]]:
    """The whitespace that comes next, and the marker after it or "". If the output ends first, both are text."""
    blank: list[str] = []
    try:
        yield hold_blank(blank)
        marker = yield match(markers)
    except EndOfOutput as end:
        reply.write("".join(blank) + end.partial)
        raise
    return "".join(blank), marker
