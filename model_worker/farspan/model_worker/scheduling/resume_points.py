"""Where a prompt's sliding windows or recurrent states are cached, since keeping them at every block costs too much."""

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.cache_spec import BoundedSpec

_REWRITTEN_TOKENS = 32  # at a prompt's end: the opening of a reply, which a template may spell otherwise next turn
_SPACING = 8  # between a prompt's end and the first point before it, in multiples of the pages that a point takes


def resume_points(num_prompt_tokens: int, spec: BoundedSpec) -> set[int]:
    """Block counts: the prompt's last block edges, and earlier ones at distances that double.

    So a prompt has a logarithmic number of them, and an edit far from its end recomputes at most four times the tokens
    that follow the edit.
    """
    last = num_prompt_tokens // BLOCK_SIZE
    points = {last, (num_prompt_tokens - _REWRITTEN_TOKENS) // BLOCK_SIZE}
    distance = _SPACING * max(1, spec.pages_per_sequence - 1)
    while 2 * distance <= last:
        points.add((last - distance) // distance * distance)  # a multiple, so that later turns choose it again
        distance *= 2
    return {point for point in points if point > 0}
