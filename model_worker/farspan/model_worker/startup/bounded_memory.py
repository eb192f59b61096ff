"""Sizes the pool of a hybrid model's sliding windows or recurrent states."""

from dataclasses import dataclass

from farspan.common.errors import StartupError
from farspan.kv_store.cache_spec import BoundedSpec
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.host.memory import format_bytes

_POINTS_PER_SEQUENCE = 4  # its own pages, and cached resume points of as many bytes each


@dataclass(frozen=True, slots=True)
class BoundedFootprint:
    """What a rank's bounded layers need, under the step limits that the flags or the device's defaults set."""

    spec: BoundedSpec
    page_bytes: int
    max_step_tokens: int
    max_num_seqs: int

    @property
    def useful_pages(self) -> int:
        """Beyond these, memory is better spent on the layers that keep every token."""
        return self.pages_for(_POINTS_PER_SEQUENCE * self.max_num_seqs)

    def pages_for(self, num_sequences: int) -> int:
        return num_sequences * self.spec.pages_per_sequence + self.spec.pages_in_flight(self.max_step_tokens)

    def sequences_in(self, num_pages: int) -> int:
        return max(0, num_pages - self.pages_for(0)) // self.spec.pages_per_sequence

    def required_pages(self, config: WorkerConfig) -> int:
        """A sequence takes a whole state however short it is, so `--max-num-seqs` of them are set aside."""
        return self.pages_for(self.max_num_seqs if self.spec.is_recurrent and config.max_num_seqs else 1)

    def num_pages(self, config: WorkerConfig, cache_bytes: int, context_bytes: int) -> int:
        """Its part of `cache_bytes`. The other layers need `context_bytes` at least, which is 0 if there are none."""
        num_pages = cache_bytes // self.page_bytes
        if context_bytes:
            allowed = min(int(config.hybrid_cache_share * cache_bytes), cache_bytes - context_bytes)
            num_pages = min(allowed // self.page_bytes, self.useful_pages)
        return max(num_pages, self.required_pages(config))

    def check_fits(self, config: WorkerConfig, room_bytes: int) -> None:
        """Refuse `--max-num-seqs` states that `room_bytes` cannot hold, if it can hold any."""
        needed, count = self.required_pages(config) * self.page_bytes, self.sequences_in(room_bytes // self.page_bytes)
        if needed > room_bytes and count:
            raise StartupError(
                f"too little memory for the recurrent states: --max-num-seqs {self.max_num_seqs} needs "
                f"{format_bytes(needed)}, but there is room for {format_bytes(room_bytes)}, which holds {count}"
            )
