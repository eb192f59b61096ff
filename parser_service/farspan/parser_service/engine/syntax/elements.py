"""MiniMax M3's calls: nested elements, with a namespace token before every tag."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farspan.parser_service.engine.limits import MAX_DEPTH, MAX_HELD_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Markers, Reader, hold, hold_blank, match, scan
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax, raw_text, read_until, start_call, unquote
from farspan.parser_service.engine.syntax.element_tree import ITEM, BufferedTree, ElementTree

NAMESPACE = "]<]minimax[>["
_OPEN, _CLOSE = f"{NAMESPACE}<", f"{NAMESPACE}</"
_CALL_OPENERS = (f"{_OPEN}invoke name=", f"{NAMESPACE}invoke name=", f"{NAMESPACE} <invoke name=")
_TAGS = Markers(NAMESPACE, _OPEN, _CLOSE, before=_CALL_OPENERS)
_BRACKETS = {"<": _OPEN, "</": _CLOSE}
_AFTER_GAP = Markers(*_BRACKETS)
_TAG_END = Markers(">", before=[NAMESPACE])


class Elements(Syntax):
    openers = (f"{_OPEN}tool_call>", f"{NAMESPACE} <tool_call>")
    closer = f"{_CLOSE}tool_call>"
    call_openers = _CALL_OPENERS
    fillers = (f"{_CLOSE}invoke>", f"{NAMESPACE} </invoke>", f"{NAMESPACE} </tool_call>")

    def read_call(self, reply: Reply, tools: Toolbox) -> Reader[None]:
        name = unquote((yield from read_until(">", _TAG_END)))
        start_call(reply, name)
        yield from _Invoke(BufferedTree(ElementTree(tools.shape(name), reply.write))).read()
        reply.end_call(complete=True)

    def write_calls(self, calls: Sequence[Call]) -> str:
        invokes = [f'{_CALL_OPENERS[0]}"{name}">{_write(arguments)}{_CLOSE}invoke>' for name, arguments in calls]
        return "\n".join([self.openers[0], *invokes, self.closer]) if calls else ""


def _write(value: object) -> str:
    if isinstance(value, Mapping):
        children = [(key, child) for key, child in value.items() if child is not None]
    elif isinstance(value, list | tuple):
        children = [(ITEM, child) for child in value]
    else:
        return "" if value is None else raw_text(value)
    return "".join([f"{_OPEN}{key}>{_write(child)}{_CLOSE}{key}>" for key, child in children])


@dataclass(slots=True)
class _Element:
    key: str | None  # None while its opener is missing
    has_text: bool = False
    has_children: bool = False
    key_after_text: str | None = None  # of its first child, if text came first: its own closer may be missing


class _Invoke:
    """Follows the nesting of one call's tags, and repairs it."""

    def __init__(self, tree: BufferedTree) -> None:
        self._tree = tree
        self._open = [_Element("invoke", has_children=True)]

    def read(self) -> Reader[None]:
        gap = ""  # whitespace after a namespace token, which starts a value unless a tag follows
        while self._open:
            element = self._open[-1]
            blank = ""
            if element.has_text or element.has_children:
                tag = yield scan(_TAGS, self._tree.text_sink())
            else:
                held = [gap]
                yield hold_blank(held)
                tag = yield match(_TAGS)
                blank = "".join(held)

            gap = ""
            if tag == NAMESPACE:
                held = []
                yield hold_blank(held)
                tag = _BRACKETS.get((yield match(_AFTER_GAP)), tag)
                gap = "".join(held)

            if not tag:
                self._write(blank)
            elif tag in _CALL_OPENERS:
                raise MalformedCallError
            elif tag != NAMESPACE:
                yield from self._read_tag(tag, gap, blank)
                gap = ""
            elif element.has_text:
                self._write(gap)
            else:
                self._open_child(None)

    def _read_tag(self, start: str, gap: str, blank: str) -> Reader[None]:
        held: list[str] = []
        ended = (yield hold(_TAG_END, held, MAX_HELD_CHARS)) == ">"
        key = "".join(held)
        if start == _CLOSE:
            self._close_tag(key, blank)
        elif ended:
            self._open_child(key)
        else:  # not a tag, but text that starts with `<`
            if not self._open[-1].has_text:
                self._open_child(None)
            self._write(f"{gap}<{key}")

    def _write(self, text: str) -> None:
        self._open[-1].has_text = True
        self._tree.text_sink()(text)

    def _open_child(self, key: str | None) -> None:
        parent = self._open[-1]
        if len(self._open) > MAX_DEPTH:
            raise MalformedCallError
        if parent.has_text and not parent.has_children and parent.key is not None:
            parent.key_after_text = key
            self._tree.leave_gap()
        parent.has_children = True
        self._open.append(_Element(key))
        self._tree.open(key)

    def _close_tag(self, key: str, blank: str) -> None:
        element = self._open[-1]
        if key == element.key:
            self._close(key, blank)
            return
        depth = next((depth for depth in reversed(range(1, len(self._open))) if self._open[depth].key == key), 0)
        if not depth and key in ("invoke", "tool_call"):
            while self._open:
                self._close(None)
        elif depth and any(inner.key_after_text is not None for inner in self._open[depth:]):
            while len(self._open) > depth + 1:
                self._close(None)
            self._close(key)
        elif len(self._open) > 1:
            self._close(key, blank)
            is_empty = not (element.has_text or element.has_children)
            if is_empty and element.key is not None and key == self._open[-1].key:  # the closer was its parent's
                self._close(key)

    def _close(self, key: str | None, blank: str = "") -> None:
        """Closes the innermost element. `key` is that of its closing tag, or None if it has none."""
        element = self._open.pop()
        if element.key is None and key is not None:
            self._tree.close_unnamed(key, blank)
        elif element.key is None:
            self._tree.abandon_gap(keep_rest=element.has_children)
        elif element.key_after_text is None:
            self._tree.close(blank)
        elif key is None:
            self._tree.close_at_gap(element.key_after_text)
        else:
            self._tree.abandon_gap(keep_rest=True)
            self._tree.close(blank)
