"""Turns a choice's deltas into a sequence of content blocks, one open at a time, as Messages and Responses have them.

The blocks and their order do not depend on how the deltas were cut or merged.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from farspan.protos.v1.inference_pb2 import ChoiceDelta


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class Change(Enum):
    OPEN = auto()
    APPEND = auto()
    CLOSE = auto()


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    is_complete: bool = True  # or else it is a call that was cut off or is malformed

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Step = tuple[Change, Block]
"""After an `APPEND`, the block's last piece is the new one."""


class ContentBlocks:
    def __init__(self) -> None:
        self.current: Block | None = None
        self.num_blocks = self._num_chars = 0

    def feed(self, delta: ChoiceDelta) -> Iterator[Step]:
        yield from self._write(Kind.REASONING, delta.reasoning)
        content, start = delta.content, self._num_chars
        for call in delta.tool_calls:
            if call.id:
                yield from self._write(Kind.TEXT, content[self._num_chars - start : call.content_offset - start])
                yield from self.open(Kind.CALL, call.id, call.name)
            yield from self._write(Kind.CALL, call.arguments_json)
            if call.HasField("complete") and self.current:
                self.current.is_complete = call.complete
                yield from self._close()
        yield from self._write(Kind.TEXT, content[self._num_chars - start :])
        if delta.finish_reason:
            yield from self._close()

    def open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Step]:
        yield from self._close()
        self.current = Block(kind, self.num_blocks, call_id, name)
        self.num_blocks += 1
        yield Change.OPEN, self.current

    def _write(self, kind: Kind, text: str) -> Iterator[Step]:
        if not text:
            return
        if self.current is None or self.current.kind is not kind:
            yield from self.open(kind)
        assert self.current is not None
        self._num_chars += len(text) if kind is Kind.TEXT else 0
        self.current.pieces.append(text)
        yield Change.APPEND, self.current

    def _close(self) -> Iterator[Step]:
        if block := self.current:
            self.current = None
            yield Change.CLOSE, block
