"""MiniMax M3's calls: nested elements, with a namespace token before every tag."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farspan.parser_service.engine.limits import MAX_DEPTH, MAX_HELD_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Markers, Reader, discard, hold, hold_blank, match, scan
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax, raw_text, read_until, start_call, unquote
from farspan.parser_service.engine.syntax.element_tree import ITEM, BufferedTree, ElementTree

NAMESPACE = "]<]minimax[>["
_OPEN, _CLOSE = f"{NAMESPACE}<", f"{NAMESPACE}</"
_CALL_OPENERS = (f"{_OPEN}invoke name=", f"{NAMESPACE}invoke name=")
_TAGS = Markers(NAMESPACE, _OPEN, _CLOSE, before=_CALL_OPENERS)
_TAG_END = Markers(">", before=[NAMESPACE])


class Elements(Syntax):
    openers = (f"{_OPEN}tool_call>",)
    closer = f"{_CLOSE}tool_call>"
    call_openers = _CALL_OPENERS
    fillers = (f"{_CLOSE}invoke>",)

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


class _Invoke:
    """Follows the nesting of one call's tags, and repairs it."""

    def __init__(self, tree: BufferedTree) -> None:
        self._tree = tree
        self._open = [_Element("invoke", has_children=True)]

    def read(self) -> Reader[None]:
        while self._open:
            element = self._open[-1]
            blank = ""
            if element.has_children:
                tag = yield scan(_TAGS, discard)
            elif element.has_text:
                tag = yield scan(_TAGS, self._tree.text_sink())
            else:
                held: list[str] = []
                yield hold_blank(held)
                tag = yield match(_TAGS)
                blank = "".join(held)

            if not tag:
                self._write(blank)
            elif tag in _CALL_OPENERS:
                raise MalformedCallError
            elif tag == NAMESPACE:
                if not element.has_text:
                    self._open_child(None)
            else:
                held = []
                ended = (yield hold(_TAG_END, held, MAX_HELD_CHARS)) == ">"
                key = "".join(held)
                if tag == _CLOSE:
                    self._close_tag(key, blank)
                elif ended:
                    self._open_child(key)
                else:  # not a tag, but a value that starts with `<` and lacks its opener
                    self._open_child(None)
                    self._write(f"<{key}")

    def _write(self, text: str) -> None:
        self._open[-1].has_text = True
        self._tree.text_sink()(text)

    def _open_child(self, key: str | None) -> None:
        if self._open[-1].has_text:  # text has no children, so its closer is missing
            self._close(None)
        if len(self._open) > MAX_DEPTH:
            raise MalformedCallError
        self._open[-1].has_children = True
        self._open.append(_Element(key))
        self._tree.open(key)

    def _close_tag(self, key: str, blank: str) -> None:
        element = self._open[-1]
        if key == element.key:
            self._close(key, blank)
        elif key in ("invoke", "tool_call") and all(inner.key != key for inner in self._open[1:]):
            while self._open:
                self._close(None)
        elif len(self._open) > 1:
            self._close(key, blank)
            is_empty = not (element.has_text or element.has_children)
            if is_empty and element.key is not None and key == self._open[-1].key:  # the closer was its parent's
                self._close(key)

    def _close(self, key: str | None, blank: str = "") -> None:
        element = self._open.pop()
        if element.key is not None:
            self._tree.close(blank)
        elif key is not None:
            self._tree.close_unnamed(key, blank)
        else:
            self._tree.abandon_unnamed(keep_children=element.has_children)
