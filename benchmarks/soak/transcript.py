"""What a client was sent for one request, in the same terms for both APIs, and the rules that it must keep."""

from collections import defaultdict
from dataclasses import dataclass, field, fields

import grpc


@dataclass(slots=True)
class Answer:
    """One choice, or a piece of one."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reasoning: str = ""
    content: str = ""
    calls: str = ""  # each call's name and arguments, without its random id
    finish: str = ""

    def extend(self, piece: "Answer") -> None:
        for name in _PARTS:
            setattr(self, name, getattr(self, name) + getattr(piece, name))

    def departures(self, whole: "Answer") -> list[str]:
        """The parts that are not as in `whole`. Until this is finished, it need only be a prefix."""
        pairs = {name: (getattr(self, name), getattr(whole, name)) for name in _PARTS}
        return [name for name, (own, theirs) in pairs.items() if own != (theirs if self.finish else theirs[: len(own)])]


_PARTS = tuple(part.name for part in fields(Answer))


class Transcript:
    """A request is accepted once, each of its choices finishes once, and it ends once: with its usage, or an error."""

    def __init__(self, num_choices: int) -> None:
        self.answers: defaultdict[int, Answer] = defaultdict(Answer)
        self.num_tokens = 0
        self.is_accepted = self.is_complete = False
        self.num_cached_tokens = 0
        self.error: tuple[grpc.StatusCode, str] | None = None
        self.violations: list[str] = []
        self._num_choices = num_choices

    @property
    def has_ended(self) -> bool:
        return self.is_complete or self.error is not None

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            self.violations.append(otherwise)

    def accept(self) -> None:
        self.require(not self.is_accepted, "it was accepted twice")
        self.is_accepted = True

    def add(self, index: int, piece: Answer) -> None:
        self.require(self.is_accepted and not self.has_ended, "output came before its start or after its end")
        self.require(not self.answers[index].finish, "a choice went on after it had finished")
        self.answers[index].extend(piece)
        self.num_tokens += len(piece.token_ids)

    def complete(self, num_tokens: int, num_cached_tokens: int) -> None:
        finished = sorted(index for index, answer in self.answers.items() if answer.finish)
        self.require(not self.has_ended, "it ended twice")
        self.require(finished == list(range(self._num_choices)), "it ended with a choice unfinished")
        self.require(num_tokens == self.num_tokens, "its usage is not the number of its tokens")
        self.is_complete, self.num_cached_tokens = True, num_cached_tokens

    def fail(self, status: grpc.StatusCode, message: str) -> None:
        self.require(not self.has_ended, "it ended twice")
        self.require(bool(message), "its error has no message")
        self.error = status, message

    def lose_connection(self, message: str) -> None:
        """A gateway that dies just after a reply's end has not ended it twice."""
        if not self.has_ended:
            self.fail(grpc.StatusCode.UNAVAILABLE, message)
