"""Sizes the KV cache and the context, and refuses a model that cannot fit."""

from dataclasses import dataclass

from farspan.common.errors import StartupError
from farspan.kernels.platforms import Platform
from farspan.kernels.specs import PAGE_SIZE, cdiv
from farspan.kv_store.block_pool import blocks_for
from farspan.kv_store.tiers.capped_folder import FILL
from farspan.model_worker.config.worker import GIB, WorkerConfig
from farspan.model_worker.host.memory import format_bytes
from farspan.model_worker.startup.bounded_memory import BoundedFootprint

_USUAL_HOST_CACHE_BYTES = 4 * GIB  # cached prefixes fill whatever they are given, and the machine has other uses
_FILE_OVERHEAD = 1.01  # headers and checksums
_SPARE_PAGES = 512  # beside a sequence of the greatest length, so that short requests are still served


def step_limits(config: WorkerConfig, platform: Platform) -> tuple[int, int]:
    """The most tokens, and the most sequences, in a step."""
    max_tokens = config.max_num_batched_tokens or platform.max_num_batched_tokens
    return max_tokens, min(config.max_num_seqs or platform.max_num_seqs, max_tokens)


@dataclass(frozen=True, slots=True)
class Capacity:
    num_pages: int
    max_model_len: int
    num_bounded_pages: int = 0


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a rank's shard of a model needs of its device."""

    weight_bytes: int
    page_bytes: int  # over all layers that keep every token; with a `stride`, the mean of its pages
    max_positions: int
    tower_working_bytes: int = 0  # on a GPU, while the largest image or video segment is encoded
    offloaded_bytes: int = 0  # the part of a block that its page has no room for
    bounded: BoundedFootprint | None = None  # of a hybrid model
    stride: int = 1  # of the block pool, whose pages come in multiples of it

    @property
    def block_bytes(self) -> int:
        return self.page_bytes + self.offloaded_bytes

    def host_blocks(self, config: WorkerConfig) -> int:
        if self.bounded is None:
            return config.host_tier_bytes // self.block_bytes
        if not self.block_bytes:
            return config.host_tier_bytes // self.bounded.page_bytes
        return int(config.host_tier_bytes * (1 - config.hybrid_cache_share)) // self.block_bytes

    def disk_blocks(self, config: WorkerConfig) -> int:
        """What the folder is sure to keep, if no other worker shares it."""
        size = self.block_bytes or (self.bounded.page_bytes if self.bounded else 0)
        return int(FILL * config.disk_tier_bytes / (_FILE_OVERHEAD * size * config.tensor_parallel_size))

    def context_bytes(self, config: WorkerConfig) -> int:
        """For one request of `--max-model-len` or, without that flag, of one page."""
        return cdiv(blocks_for(config.max_model_len or 1), self.stride) * self.stride * self.page_bytes

    def required_bytes(self, config: WorkerConfig) -> int:
        """The smallest cache that the flags allow."""
        bounded_bytes = self.bounded.required_pages(config) * self.bounded.page_bytes if self.bounded else 0
        return self.context_bytes(config) + bounded_bytes

    def num_bounded_pages(self, config: WorkerConfig, cache_bytes: int) -> int:
        return self.bounded.num_pages(config, cache_bytes, self.context_bytes(config)) if self.bounded else 0

    def num_pages(self, config: WorkerConfig, cache_bytes: int) -> int:
        """If pages hold only part of their blocks, the last tier must have room for them all."""
        if self.bounded:
            cache_bytes -= self.num_bounded_pages(config, cache_bytes) * self.bounded.page_bytes
            if not self.page_bytes:  # pages then cost nothing, and only name blocks
                longest = blocks_for(config.max_model_len or self.max_positions)
                return (cache_bytes >= 0) * self.bounded.max_num_seqs * longest
        num_pages = max(0, cache_bytes) // (self.stride * self.page_bytes) * self.stride
        if self.offloaded_bytes:
            return min(num_pages, self.disk_blocks(config) if config.kv_offload_dir else self.host_blocks(config))
        return num_pages

    def check_fits(self, config: WorkerConfig, available_bytes: int, place: str) -> None:
        """Refuse, before any weight is read, what cannot fit in `available_bytes`."""
        self.check_tiers(config)
        cache_bytes = config.kv_cache_memory_bytes or self.required_bytes(config)
        if self.bounded and not config.kv_cache_memory_bytes:
            self.bounded.check_fits(config, available_bytes - self.weight_bytes - self.context_bytes(config))
        if self.weight_bytes + cache_bytes > available_bytes:
            flag = "--kv-cache-memory-bytes" if config.kv_cache_memory_bytes else "--max-model-len"
            asked = config.kv_cache_memory_bytes or config.max_model_len
            cache = f" and the KV cache {format_bytes(cache_bytes)} ({flag})" if asked else ""
            cache = cache or (f" and the KV cache at least {format_bytes(cache_bytes)}" if self.bounded else "")
            raise StartupError(
                f"too little memory: the weights need {format_bytes(self.weight_bytes)}{cache}, "
                f"but {place} has {format_bytes(available_bytes)} available"
            )

    def check_tiers(self, config: WorkerConfig) -> None:
        sizes = {"--kv-offloading-size": self.host_blocks(config)} if config.kv_offloading_size else {}
        if config.kv_offload_dir:
            sizes["--kv-offload-dir-size"] = self.disk_blocks(config)
        if config.kv_offloading_size and self.bounded and self.block_bytes:
            share, size = int(config.host_tier_bytes * config.hybrid_cache_share), self.bounded.page_bytes
            if share < size:
                raise StartupError(
                    f"--hybrid-cache-share of --kv-offloading-size has no room for one page of windows or states, "
                    f"of {format_bytes(size)} a rank"
                )
        for flag, num_blocks in sizes.items():
            if num_blocks < self.stride:
                least = "one block" if self.stride == 1 else f"{self.stride} blocks"
                raise StartupError(f"{flag} has no room for {least}, of {format_bytes(self.block_bytes)} a rank")
        if self.offloaded_bytes and config.max_model_len:
            flag, num_blocks = sizes.popitem()
            if num_blocks < blocks_for(config.max_model_len):
                raise StartupError(
                    f"with --kv-resident-share, {flag} must hold all of --max-model-len {config.max_model_len}, "
                    f"but it holds {num_blocks * PAGE_SIZE} tokens"
                )

    def host_cache_bytes(self, config: WorkerConfig, room_bytes: int) -> int:
        """The default on a CPU: at most half of the room that the weights leave, unless the context needs more."""
        wanted = (blocks_for(config.max_model_len or self.max_positions) + _SPARE_PAGES) * self.page_bytes
        useful = self.bounded.useful_pages * self.bounded.page_bytes if self.bounded else 0
        size = min(max(wanted + useful, _USUAL_HOST_CACHE_BYTES), room_bytes // 2)
        required = self.required_bytes(config) + _SPARE_PAGES * self.page_bytes
        return max(size, min(required, room_bytes)) if config.max_model_len or self.bounded else size

    def capacity(self, config: WorkerConfig, cache_bytes: int) -> Capacity:
        num_pages = self.num_pages(config, cache_bytes)
        needed = blocks_for(config.max_model_len or 1)
        if self.bounded:
            self.bounded.check_fits(config, cache_bytes - self.context_bytes(config))
        if num_pages < needed:
            what = f"--max-model-len {config.max_model_len}" if config.max_model_len else "a single page"
            what += ", with the windows or states of one request," if self.bounded else ""
            source = "--kv-cache-memory-bytes gives" if config.kv_cache_memory_bytes else "there is room for"
            raise StartupError(
                f"too little memory for the KV cache: {what} needs {format_bytes(self.required_bytes(config))}, "
                f"but {source} {format_bytes(cache_bytes)}, which holds {num_pages * PAGE_SIZE} tokens"
            )
        max_model_len = config.max_model_len or min(self.max_positions, num_pages * PAGE_SIZE)
        return Capacity(num_pages, max_model_len, self.num_bounded_pages(config, cache_bytes))
