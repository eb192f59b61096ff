"""How storage beyond the device's pages joins the scheduler."""

import time

from farspan.kv_store.tiers.stats import TierStats, TransferStats
from farspan.model_worker.scheduling.sequence import Sequence

_PAUSE_S = 0.0005


class KVLoadError(Exception):
    """A step needed the contents of these pages, which are gone. It has sampled nothing, and must be retracted."""

    def __init__(self, pages: set[int]) -> None:
        self.pages = pages


class KVConnector:
    """The scheduler's hooks for blocks that are stored elsewhere. This base class stores nothing."""

    load_failure = ""  # why the sequences that `on_load_error` last gave cannot go on, in words for a client

    @property
    def is_busy(self) -> bool:
        """Whether it has work of its own, which calls to `before_step` carry on."""
        return False

    def wait(self) -> None:
        """Pause briefly, when there is nothing to compute."""
        time.sleep(_PAUSE_S)

    def wake(self) -> None:
        """End a `wait`, or the next one. Any thread may call this."""

    def transfer_stats(self) -> TransferStats | None:
        return None

    def stats(self) -> TierStats | None:
        return None

    def before_step(self) -> None:
        """Called as each step is planned."""

    def after_step(self, duration_s: float) -> float:
        """Returns the part of the step's time that counts as computing."""
        return duration_s

    def may_prefill(self, sequence: Sequence, num_running: int) -> bool:
        """False while the sequence's next blocks are being looked up or loaded, which this may start."""
        return True

    def is_worth_waiting_for(self, older: Sequence, sequence: Sequence) -> bool:
        """Whether `sequence` should wait for its next block, which `older` is going to cache."""
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where its next chunk stops: at `end`, or before a block that need not be computed."""
        return end

    def on_cached(self, sequence: Sequence, blocks: range) -> None:
        """These blocks, which may be none, have just been computed."""

    def on_bounded_cached(self, sequence: Sequence, blocks: list[int]) -> None:
        """These blocks' bounded pages have just been cached."""

    def before_free(self, sequence: Sequence) -> None:
        """The sequence is about to give up its pages."""

    def on_finish(self, sequence: Sequence) -> None:
        """The sequence has left the scheduler."""

    def on_load_error(self, oldest: Sequence, lost_pages: set[int]) -> list[Sequence]:
        """Take note of a `KVLoadError`, given the oldest running sequence. Returns those that cannot go on."""
        return []
