"""Explains a request's prefix cache misses, by comparing it with the requests before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.services.gateway.history.record import Record


@dataclass(frozen=True, slots=True)
class Miss:
    """A run of prompt tokens that were computed for one reason. The page's causes.js words each cause."""

    cause: str
    end: int
    other: int | None = None  # the number of the request that it was compared with
    parts: Sequence[str] = ()  # what differs from that one
    start: int = 0


def explain(record: Record, earlier: Sequence[Record]) -> list[Miss]:
    """Runs that cover the prompt from its cached tokens to its end. `earlier` has the newest first."""
    misses, start = [], record.num_cached_tokens
    for miss in _causes(record, [it for it in earlier if _was_computed_before(it, record)]):
        if miss.end > start:
            misses.append(replace(miss, start=start))
            start = miss.end
    return misses


def _was_computed_before(other: Record, record: Record) -> bool:
    return other.first_token_at is not None and other.first_token_at <= (record.first_token_at or 0.0)


def _causes(record: Record, earlier: Sequence[Record]) -> list[Miss]:
    """Each cause with how far it reaches. Where two cover a token, the first one counts."""
    length, placement = record.num_prompt_tokens, record.placement
    if not placement.has_prefix_caching:
        return [Miss("caching_off", length)]
    if record.scores_prompt:
        return [Miss("prompt_logprobs", length)]
    if length <= BLOCK_SIZE:
        return [Miss("short", length)]
    num_reusable = (length - 1) // BLOCK_SIZE  # the last token is always computed

    def reach(num_blocks: int) -> int:
        return min(num_blocks, num_reusable) * BLOCK_SIZE

    closest, num_shared = _closest(record, earlier)
    causes = [
        Miss("no_snapshot", reach(record.num_matched_tokens // BLOCK_SIZE)),
        Miss("other_worker", reach(placement.num_blocks_elsewhere)),
    ]
    if closest:
        causes.append(Miss(_why_gone(record, closest), reach(num_shared), closest.number))
    causes.append(Miss("evicted", reach(placement.num_known_blocks)))
    start = max(record.num_cached_tokens, *(miss.end for miss in causes))
    if start >= reach(num_reusable):
        return [*causes, Miss("last_block", length)]
    return [*causes, _why_new(record, closest, num_shared, start)]


def _closest(record: Record, earlier: Sequence[Record]) -> tuple[Record | None, int]:
    """The request that shares the most blocks, and their number. Ties go to the same conversation, then the newest."""
    ours, closest, num_shared, is_same_thread = record.fingerprint, None, 0, False
    for other in earlier:
        theirs = other.fingerprint
        if ours.shares(theirs, num_shared + 1):
            closest, num_shared, is_same_thread = other, ours.num_shared_blocks(theirs), ours.is_same_thread(theirs)
        elif not is_same_thread and ours.is_same_thread(theirs) and ours.shares(theirs, num_shared):
            closest, is_same_thread = other, True
    return closest, num_shared


def _why_gone(record: Record, other: Record) -> str:
    if record.placement.incarnation == other.placement.incarnation:
        return "evicted"
    return "restarted" if record.placement.address == other.placement.address else "other_worker"


def _why_new(record: Record, closest: Record | None, num_shared: int, start: int) -> Miss:
    ours, length = record.fingerprint, record.num_prompt_tokens
    if closest is None or not closest.fingerprint.blocks:
        return Miss("new", length)
    if num_shared == len(closest.fingerprint.blocks):
        return Miss("appended", length, closest.number)
    if start > num_shared * BLOCK_SIZE:  # it is closer to a request that is no longer remembered
        return Miss("new", length)
    if ours.preamble == closest.fingerprint.preamble and ours.thread != closest.fingerprint.thread:
        return Miss("new_conversation", length, closest.number)
    return Miss("changed", length, closest.number, ours.changed_parts(closest.fingerprint))
