"""Forks a request's choices once its first choice has computed the prompt."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from farspan.model_worker.engine.request import Request

_TOKENS_PER_STEP = 1 << 20  # a fork copies its prompt's ids and block table, which holds up the step


@dataclass(eq=False, slots=True)
class _Group:
    unforked: dict[Hashable, Request]
    num_started: int = 1  # and not yet ended
    is_prefilled: bool = False


class Choices:
    """The choices that are not yet in the scheduler. Once there, they find the prompt's blocks in the prefix cache.

    Until then they count against no limit, and keep no other request waiting.
    """

    def __init__(self, max_started: int) -> None:
        """`max_started` is for each request."""
        self._max_started = max_started
        self._groups: dict[Hashable, _Group] = {}  # by the id of each choice
        self._changed: dict[_Group, None] = {}
        self.num_unforked = 0

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self._groups

    def add(self, request: Request) -> None:
        """Hold the forks of a request that is starting."""
        if request.forks:
            group = _Group({fork.id: fork for fork in request.forks})
            self._groups |= dict.fromkeys([request.id, *group.unforked], group)
            self.num_unforked += len(group.unforked)

    def on_first_token(self, request_id: Hashable) -> None:
        if group := self._groups.get(request_id):
            group.is_prefilled = True
            self._changed[group] = None

    def on_end(self, request_id: Hashable) -> None:
        """If this choice was computing the prompt, the next takes over."""
        if (group := self._groups.pop(request_id, None)) is None:
            return
        if group.unforked.pop(request_id, None):
            self.num_unforked -= 1
        else:
            group.num_started -= 1
            self._changed[group] = None

    def forks(self) -> Iterator[Request]:
        """Those to start in this step."""
        num_tokens = 0
        for group in list(self._changed):
            del self._changed[group]
            while group.unforked and group.num_started < (self._max_started if group.is_prefilled else 1):
                if num_tokens >= _TOKENS_PER_STEP:
                    self._changed[group] = None
                    return
                request = group.unforked.pop(next(iter(group.unforked)))
                group.num_started += 1
                self.num_unforked -= 1
                num_tokens += np.size(request.prompt_ids)
                yield request
