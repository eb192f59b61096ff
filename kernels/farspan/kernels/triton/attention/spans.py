"""The spans of absolute positions that attention reduces one at a time.

Without a window (WINDOW is 0), span j covers pages j^2 up to (j + 1)^2. Growing spans keep short sequences parallel,
while a million tokens need only 91 partials. With a window every span is SPAN tokens, so a query has as many at any
position.
"""

import math

import triton
import triton.language as tl

from farspan.kernels.specs import PAGE_SIZE, cdiv

_PAGE = tl.constexpr(PAGE_SIZE)


def span_tokens(window: int | None) -> int:
    """The kernels' SPAN: about the square root of the window's pages."""
    return PAGE_SIZE * math.isqrt(cdiv(window, PAGE_SIZE)) if window else 0


def most_spans(window: int | None, max_seq_len: int) -> int:
    """The most that one query sees."""
    if window:
        return cdiv(min(window, max_seq_len) - 1, span_tokens(window)) + 1
    return math.isqrt((max_seq_len - 1) // PAGE_SIZE) + 1


@triton.jit
def seen_spans(
    first_position: tl.tensor, length: tl.tensor, WINDOW: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first span that the queries in [first_position, length) see, and the number that they see."""
    if WINDOW:
        first = tl.maximum(first_position + 1 - WINDOW, 0) // SPAN
        count = (length - 1) // SPAN + 1 - first
    else:
        first = 0
        # Adding 0.5 keeps an approximate square root from falling just below an integer.
        count = tl.sqrt(((length - 1) // _PAGE).to(tl.float32) + 0.5).to(tl.int32) + 1
    return first, count


@triton.jit
def span_start(span: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    return span * SPAN if SPAN else span * span * _PAGE
