"""Bounds the work on one request's schemas, since a small schema can stand for a grammar of any size."""

from farspan.common.lark_text import TooComplex
from farspan.common.limits import Limit, OverLimit
from farspan.services.preprocessor.time_slice import check_time

_PATTERN_CHARS = Limit(4 << 20, "characters in a request's patterns, with their classes written out")


class Budget:
    def __init__(self) -> None:
        self._steps = 400_000
        self._pattern_chars = _PATTERN_CHARS.maximum

    def spend(self, steps: int) -> None:
        check_time()
        self._steps -= steps
        if self._steps < 0:
            raise TooComplex

    def spend_on_pattern(self, num_chars: int) -> None:
        self._pattern_chars -= num_chars
        if self._pattern_chars < 0:
            raise OverLimit(_PATTERN_CHARS)
