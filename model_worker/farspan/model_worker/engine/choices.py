"""Holds back the many sequences of one client request: its choices, and the prompts of a list."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from farspan.model_worker.engine.request import Request

_TOKENS_PER_STEP = 1 << 20  # starting a sequence copies its prompt's ids and block table, which holds up the step
_STARTS_PER_STEP = 16


@dataclass(eq=False, slots=True)
class _Group:
    key: Hashable
    ready: dict[Hashable, Request] = field(default_factory=dict)
    started: set[Hashable] = field(default_factory=set)  # and not yet ended
    size: int = 0


class Choices:
    """The sequences that are not yet in the scheduler. Here they count against no limit, and keep nobody waiting.

    A fork is ready once its request's first choice has computed the prompt, whose blocks it then finds in the prefix
    cache. Each group may start a few sequences. For more, the groups take turns at a part of `max_num_seqs`, so that
    the rest stays free for new requests.
    """

    def __init__(self, max_num_seqs: int) -> None:
        self._allowance, self._num_spare = max(1, max_num_seqs // 16), max_num_seqs * 5 // 8
        self._groups: dict[Hashable, _Group] = {}
        self._group_of: dict[Hashable, _Group] = {}
        self._forks: dict[Hashable, dict[Hashable, Request]] = {}  # by the choice that they wait for
        self._waits_in: dict[Hashable, dict[Hashable, Request]] = {}
        self._below_allowance: dict[_Group, None] = {}  # of those with ready sequences, next first
        self._turns: dict[_Group, None] = {}  # the others

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self._group_of

    @property
    def num_held(self) -> int:
        return len(self._waits_in)

    def add(self, request: Request) -> bool:
        """Returns whether its first choice starts now."""
        if not request.forks and request.group is None:
            return True
        key = request.id if request.group is None else request.group
        group = self._groups.setdefault(key, _Group(key))
        group.size += 1 + len(request.forks)
        self._group_of |= {each.id: group for each in (request, *request.forks)}
        self._forks[request.id] = forks = {fork.id: fork for fork in request.forks}
        self._waits_in |= dict.fromkeys(forks, forks)
        if starts := len(group.started) < self._allowance and not group.ready:
            group.started.add(request.id)
        else:
            self._make_ready(group, {request.id: request})
        return starts

    def on_first_token(self, request_id: Hashable) -> None:
        if forks := self._forks.pop(request_id, None):
            self._make_ready(self._group_of[request_id], forks)

    def on_end(self, request_id: Hashable) -> None:
        """If this choice was to compute the prompt, the next takes over."""
        if (group := self._group_of.pop(request_id, None)) is None:
            return
        self._waits_in.pop(request_id, {}).pop(request_id, None)
        self._num_spare += request_id in group.started and len(group.started) > self._allowance
        group.started.discard(request_id)
        if forks := self._forks.pop(request_id, None):
            heir = forks.pop(next(iter(forks)))
            self._forks[heir.id] = forks
            self._make_ready(group, {heir.id: heir})
        self._file(group)
        group.size -= 1
        if not group.size:
            del self._groups[group.key]

    def to_start(self) -> Iterator[Request]:
        """Those to start in this step."""
        num_tokens = 0
        for _ in range(_STARTS_PER_STEP):
            groups = self._below_allowance or (self._turns if self._num_spare else {})
            if not groups or num_tokens >= _TOKENS_PER_STEP:
                return
            del groups[group := next(iter(groups))]
            request = group.ready.pop(next(iter(group.ready)))
            del self._waits_in[request.id]
            self._num_spare -= len(group.started) >= self._allowance
            group.started.add(request.id)
            self._file(group)
            num_tokens += np.size(request.prompt_ids)
            yield request

    def _make_ready(self, group: _Group, requests: dict[Hashable, Request]) -> None:
        group.ready.update(requests)
        self._waits_in |= dict.fromkeys(requests, group.ready)
        self._file(group)

    def _file(self, group: _Group) -> None:
        is_below = len(group.started) < self._allowance
        for queue, belongs in ((self._below_allowance, is_below), (self._turns, not is_below)):
            if group.ready and belongs:
                queue.setdefault(group)
            else:
                queue.pop(group, None)
