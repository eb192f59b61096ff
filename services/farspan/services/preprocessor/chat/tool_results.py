"""Orders tool results for a template that shows no call ids, where the model can pair the two only by position."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from farspan.rpc.errors import RequestError, invalid
from farspan.services.preprocessor.chat.template import JsonObject


@dataclass(slots=True)
class _Round:
    """Assistant messages in a row, and the results that come before the next one. Each is an index into `messages`."""

    turns: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    is_awaited: bool = False  # the model is to answer these results, with no other turn between


def results_in_call_order(messages: list[JsonObject], takes_lone_results: bool) -> list[JsonObject]:
    """`messages` with each round's results sorted by their calls. Refuses results that would meet the wrong call."""
    ordered = list(messages)
    for each in _rounds(messages):
        result_ids = {index: messages[index].get("tool_call_id", "") for index in each.results}
        if not any(result_ids.values()):
            continue
        calls = _calls_answered(messages, each.turns, set(result_ids.values()))
        if calls or not takes_lone_results:
            for place, index in zip(each.results, _paired(calls, result_ids, each.is_awaited), strict=True):
                ordered[place] = messages[index]
    return ordered


def _rounds(messages: list[JsonObject]) -> Iterator[_Round]:
    current, has_moved_on = _Round(), False
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if current.results or has_moved_on:
                yield current
                current, has_moved_on = _Round(), False
            current.turns.append(index)
        elif message["role"] in ("tool", "user"):
            has_moved_on = message["role"] == "user"
            if not has_moved_on:
                current.results.append(index)
    current.is_awaited = not has_moved_on
    yield current


def _calls_answered(messages: list[JsonObject], turns: list[int], result_ids: set[str]) -> list[tuple[str, str]]:
    """The id and the param of each call, from the first of `turns` that has a result. Earlier ones were abandoned."""
    calls = [
        [(call["id"], f"messages[{index}].tool_calls[{number}].id") for number, call in enumerate(turn_calls)]
        for index in turns
        if (turn_calls := messages[index].get("tool_calls"))
    ]
    first = next((i for i, turn in enumerate(calls) if any(call_id in result_ids for call_id, _ in turn)), 0)
    return [call for turn in calls[first:] for call in turn]


def _paired(calls: list[tuple[str, str]], result_ids: dict[int, str], is_awaited: bool) -> list[int]:
    """The results in the order of their calls. Where either side has no id, they fill the free places in turn."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, (call_id, _) in enumerate(calls):
        places[call_id].append(place)
    by_place: dict[int, int] = {}
    unplaced: deque[int] = deque()
    for index, call_id in result_ids.items():
        if not call_id or (call_id not in places and "" in places):
            unplaced.append(index)
        elif call_id not in places:
            raise _refusal(f"messages[{index}].tool_call_id", call_id, "matches no call in the assistant's last turn")
        elif not places[call_id]:
            raise _refusal(f"messages[{index}].tool_call_id", call_id, "already has a result")
        else:
            by_place[places[call_id].popleft()] = index

    answered, last_place = set(result_ids.values()), max(by_place, default=-1)
    for place, (call_id, param) in enumerate(calls):
        if place in by_place:
            continue
        if unplaced:
            by_place[place] = unplaced.popleft()
        elif place < last_place or (is_awaited and call_id and call_id not in answered):
            raise _refusal(param, call_id, "has no result, though another call of its turn has one")
    return [*(by_place[place] for place in sorted(by_place)), *unplaced]


def _refusal(param: str, call_id: str, problem: str) -> RequestError:
    return invalid(param, f"is {call_id[:200]!r}, which {problem}; this model pairs calls and results by position")
