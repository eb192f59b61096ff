"""What every notation of values shares: unions, recursion, and the order and number of members."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from farspan.common.lark_text import Rules, repeat
from farspan.services.preprocessor.grammars.scalars import Scalars
from farspan.services.preprocessor.grammars.values import MAX_ORDERED_KEYS, Array, Object, Value


class Notation(ABC):
    """Writes the rules of values. `separator` is the terminal between members, if there is one."""

    separator = ""

    def __init__(self, rules: Rules, scalars: Scalars) -> None:
        self._rules = rules
        self._scalars = scalars
        self._names: dict[Value, str] = {}
        self._pending: list[Value] = []

    def write(self, value: Value) -> str:
        """The rule of a whole reply's or call's value."""
        name = self._root(value)
        while self._pending:
            value = self._pending.pop()
            self._rules.define(self._names[value], " | ".join(dict.fromkeys(self._alternatives(value))))
        return name

    def _root(self, value: Value) -> str:
        return self._name(value)

    @abstractmethod
    def _alternatives(self, value: Value) -> list[str]: ...

    @abstractmethod
    def _member(self, key: str, value: Value) -> str: ...

    @abstractmethod
    def _other_member(self, option: Object, value: Value) -> str: ...

    def _item(self, value: Value) -> str:
        return self._name(value)

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._rules.reserve()
            self._pending.append(value)
        return self._names[value]

    def _members(self, option: Object) -> str:
        parts = [(self._member(key, value), key in option.required) for key, value in option.members.items()]
        if len(option.members) - len(option.required) > MAX_ORDERED_KEYS:
            optional = self._rules.rule(" | ".join(member for member, is_required in parts if not is_required))
            pool = self._several(optional, 1, None), False
            parts = [pool, *(it for part in parts if part[1] for it in (part, pool))]
        if option.others and option.max_others != 0:
            other = self._rules.rule(self._other_member(option, option.others))
            parts.append((self._several(other, option.min_others, option.max_others), option.min_others > 0))
        if not parts:
            return ""
        name, is_required = self._some_of(parts)
        return name if is_required else f"{name}?"

    def _some_of(self, parts: Sequence[tuple[str, bool]]) -> tuple[str, bool]:
        """One or more of the (rule, is required) parts, in order. Halving keeps the grammar shallow and linear."""
        if len(parts) == 1:
            return self._rules.rule(parts[0][0]), parts[0][1]
        left, needs_left = self._some_of(parts[: len(parts) // 2])
        right, needs_right = self._some_of(parts[len(parts) // 2 :])
        ways = [f"{left} {self.separator} {right}"] + [left] * (not needs_right) + [right] * (not needs_left)
        return self._rules.rule(" | ".join(ways)), needs_left or needs_right

    def _items(self, option: Array) -> str:
        first, items = option.first[: option.at_most], ""
        if option.rest and (option.at_most is None or option.at_most > len(first)):
            at_most = None if option.at_most is None else option.at_most - len(first)
            items = self._several(self._item(option.rest), option.at_least - len(first), at_most)
        for index in reversed(range(len(first))):
            later = items and f"({self.separator} {items})" + "?" * (index + 1 >= option.at_least)
            items = self._rules.rule(self._item(first[index]), later)
        return items and items + "?" * (not option.at_least)

    def _several(self, item: str, at_least: int, at_most: int | None) -> str:
        """At least one."""
        more = repeat(f"{self.separator} {item}", max(0, at_least - 1), None if at_most is None else at_most - 1)
        return self._rules.rule(item, more)
