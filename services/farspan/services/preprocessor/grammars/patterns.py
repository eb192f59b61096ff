"""Checks a schema's `pattern`. Compiling one cannot be interrupted, and some of twenty characters would take hours."""

import re
from dataclasses import dataclass

from farspan.common import limits
from farspan.common.limits import OverLimit

_OPENERS = ("(", "(?:")
_COUNT = r"\{\s*(?P<low>\d*)\s*(?:,\s*(?P<high>\d*)\s*)?\}"
_ITEMS = re.compile(rf"{_COUNT}|(?P<mark>[*+?])|\(\?:|\\[pPu]\{{[^}}]*\}}|\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)


@dataclass(slots=True)
class _Group:
    length: int = 0  # with its counts written out
    count: int = 1  # the largest product of nested counts in it


def without_inner_anchors(pattern: str) -> str | None:
    """`pattern` without inner anchors, which xgrammar warns of and does not need. None if one is in mid-branch."""
    items = [item[0] for item in _ITEMS.finditer(pattern)]
    kept = []
    for before, item, after in zip(["", *items], items, [*items[1:], ""], strict=False):
        if (item == "^" and before not in ("", "|", *_OPENERS)) or (item == "$" and after not in ("", "|", ")")):
            return None
        if not ((item == "^" and before) or (item == "$" and after)):
            kept.append(item)
    return "".join(kept)


def check_pattern(pattern: str, path: str) -> None:
    """Raises `OverLimit` for a pattern too costly to compile. The compiler checks its syntax."""
    if len(pattern) > limits.PATTERN_LENGTH.maximum:
        raise OverLimit(limits.PATTERN_LENGTH, path)
    groups, last = [_Group()], _Group()
    for item in _ITEMS.finditer(pattern):
        if item[0] in _OPENERS:
            groups.append(_Group())
            if len(groups) > limits.SCHEMA_DEPTH.maximum + 1:
                raise OverLimit(limits.SCHEMA_DEPTH, path)
            continue
        if item["mark"] or item[0] in ("^", "$"):
            continue
        if item["low"] is None:
            last = groups.pop() if item[0] == ")" and len(groups) > 1 else _Group(length=1)
            groups[-1].length += last.length
        else:
            times = max(1, int((item["high"] or item["low"]).lstrip("0")[:9] or 1))
            if min(times, last.count) > 1 and times * last.count > limits.NESTED_COUNTS.maximum:
                raise OverLimit(limits.NESTED_COUNTS, path)
            groups[-1].length += last.length * (times - 1)
            last = _Group(last.length * times, last.count * times)
        groups[-1].count = max(groups[-1].count, last.count)
        if groups[-1].length > limits.PATTERN_LENGTH.maximum:
            raise OverLimit(limits.PATTERN_LENGTH, path)
