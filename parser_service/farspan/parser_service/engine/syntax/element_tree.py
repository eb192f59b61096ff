"""Turns nested elements into JSON as they open and close."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from farspan.parser_service.engine.limits import MAX_HELD_CHARS, Held, MalformedCallError
from farspan.parser_service.engine.scanner import Sink, discard
from farspan.parser_service.engine.schema import Shape
from farspan.parser_service.engine.values import RawValue, quote

ITEM = "item"
_BETWEEN_ITEMS = "\0"  # JSON text never holds it


@dataclass(slots=True)
class _Frame:
    shape: Shape
    out: Sink
    leaf: RawValue | None = None
    bracket: str = ""  # that will close it, once it is known to be a container
    items: Held | None = None  # its children so far, while they are all `item` and the schema does not decide
    end_tag: str = ""  # of an element inside a string, whose leaf it shares


class ElementTree:
    """Writes a call's arguments to `out`. The root is open from the start, and is closed like any element."""

    def __init__(self, shape: Shape, out: Sink) -> None:
        self._frames = [_Frame(shape, out)]

    def open(self, key: str) -> None:
        parent = self._frames[-1]
        if parent.leaf and parent.leaf.is_held and _is_container(parent.shape) and not parent.end_tag:
            parent.leaf = None
        if parent.leaf:
            parent.leaf.write(f"<{key}>")
            self._frames.append(_Frame(parent.shape, parent.out, parent.leaf, end_tag=f"</{key}>"))
            return

        if parent.items and key == ITEM:
            parent.items.write(_BETWEEN_ITEMS)
        elif parent.items:
            members = parent.items.text().split(_BETWEEN_ITEMS)
            parent.out("{" + "".join(f"{quote(ITEM)}: {member}, " for member in members))
            parent.items, parent.bracket = None, "}"
        elif parent.bracket:
            parent.out(", ")
        else:
            self._start_container(parent, key)

        if parent.items:
            self._frames.append(_Frame(parent.shape.items | parent.shape.member(ITEM), parent.items.write))
        elif parent.bracket == "]":
            self._frames.append(_Frame(parent.shape.items, parent.out))
        else:
            parent.out(f"{quote(key)}: ")
            self._frames.append(_Frame(parent.shape.member(key), parent.out))

    def _start_container(self, frame: _Frame, first_key: str) -> None:
        may_be_array, may_be_object = "array" in frame.shape.types, "object" in frame.shape.types
        if len(self._frames) == 1:
            is_array = False
        elif may_be_array != may_be_object:
            is_array = may_be_array
        elif first_key == ITEM and (may_be_array or ITEM not in frame.shape.keys):
            frame.items = Held()
            return
        else:
            is_array = False
        frame.out("[" if is_array else "{")
        frame.bracket = "]" if is_array else "}"

    def write(self, text: str) -> None:
        self.text_sink()(text)

    def text_sink(self) -> Sink:
        """Takes the text of the innermost element. Text among the members of an object or array is dropped."""
        frame = self._frames[-1]
        if frame.bracket or frame.items or len(self._frames) == 1:
            return discard
        if frame.leaf is None:
            frame.leaf = RawValue(frame.shape.types, frame.out, may_be_dropped=_is_container(frame.shape))
        return frame.leaf.write

    def close_before(self, key: str) -> None:
        """Closes an element that has no closing tag, if the element `key` that follows its text can be its sibling."""
        frame, parent = self._frames[-1], self._frames[-2]
        if parent.bracket == "]" or parent.items:
            is_sibling = key == ITEM
        else:
            is_sibling = key in parent.shape.keys if parent.shape.keys else key not in frame.shape.keys
        if not (is_sibling or frame.end_tag):
            raise MalformedCallError
        self.close("")

    def close(self, blank: str) -> None:
        """Closes the innermost element. `blank` is the whitespace in one that held nothing else."""
        frame = self._frames.pop()
        if frame.leaf and frame.end_tag:
            frame.leaf.write(blank + frame.end_tag)
        elif frame.leaf:
            frame.leaf.close()
        elif frame.items:
            frame.out(f"[{frame.items.text().replace(_BETWEEN_ITEMS, ', ')}]")
        elif frame.bracket:
            frame.out(frame.bracket)
        else:
            frame.out(_empty(frame.shape.types, blank) if self._frames else "{}")


def _is_container(shape: Shape) -> bool:
    return "string" not in shape.types and ("object" in shape.types or "array" in shape.types)


def _empty(types: frozenset[str], blank: str) -> str:
    if not types or "string" in types:
        return quote(blank)
    if "array" in types:
        return "[]"
    if "object" in types:
        return "{}"
    return quote(blank) if blank else "null"


class BufferedTree:
    """A tree that buffers what follows a tag that is, or may be, missing, until a closing tag settles it."""

    def __init__(self, tree: ElementTree) -> None:
        self._tree = tree
        self._steps: list[tuple[Callable[[str], None], str] | None] = []
        self._gaps: list[int] = []  # for each such tag, the step kept free for it
        self._size = 0

    def open(self, key: str | None) -> None:
        if key is None:
            self.leave_gap()
        else:
            self._do(self._tree.open, key, 1)

    def leave_gap(self) -> None:
        self._gaps.append(len(self._steps))
        self._steps.append(None)
        self._reserve(1)

    def text_sink(self) -> Sink:
        return partial(self._do, self._tree.write, tags=0) if self._gaps else self._tree.text_sink()

    def close(self, blank: str) -> None:
        self._do(self._tree.close, blank, 1)

    def close_unnamed(self, key: str, blank: str) -> None:
        self.close(blank)
        self._steps[self._gaps.pop()] = (self._tree.open, key)
        self._flush()

    def close_at_gap(self, next_key: str) -> None:
        """Ends an element at the end of its text. What seemed to be its children, from `next_key` on, are siblings."""
        self._steps[self._gaps.pop()] = (self._tree.close_before, next_key)
        self._flush()

    def abandon_gap(self, keep_rest: bool) -> None:
        """Leaves the last gap empty. What followed it goes to the element around it, or is dropped."""
        start = self._gaps.pop()
        if not keep_rest:
            del self._steps[start:]
        self._flush()

    def _reserve(self, size: int) -> bool:
        self._size += size
        return self._size <= MAX_HELD_CHARS

    def _do(self, action: Callable[[str], None], text: str, tags: int) -> None:
        if not self._gaps:
            action(text)
        elif self._reserve(len(text) + tags):
            self._steps.append((action, text))

    def _flush(self) -> None:
        if self._size > MAX_HELD_CHARS:
            raise MalformedCallError
        if not self._gaps:
            steps, self._steps, self._size = self._steps, [], 0
            for action, text in filter(None, steps):
                action(text)
