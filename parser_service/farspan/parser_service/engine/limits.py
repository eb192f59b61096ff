"""How much of a model's output the stream parser holds back or nests, and what happens past that."""

MAX_HELD_CHARS = 4 * 2**20  # any one stretch of text whose meaning depends on what follows
MAX_NAME_CHARS = 1024  # a tool's name
MAX_DEPTH = 256  # containers open at once in a call's arguments, the outermost included


class MalformedCallError(Exception):
    """Raised for a call that is beyond repair or past a limit. It ends incomplete, and reading resumes after it."""


class Held:
    """Text that cannot be sent yet. Only its total length decides whether it overflows, never how it was cut."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0

    def write(self, text: str) -> None:
        self._size += len(text)
        if self._size <= MAX_HELD_CHARS:
            self._pieces.append(text)

    def text(self) -> str:
        if self._size > MAX_HELD_CHARS:
            raise MalformedCallError
        return "".join(self._pieces)
