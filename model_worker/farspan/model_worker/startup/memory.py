"""Sizes the KV cache and the context, and refuses a model that cannot fit."""

from dataclasses import dataclass

from farspan.common.errors import StartupError
from farspan.kernels.specs import PAGE_SIZE
from farspan.kv_store.block_pool import blocks_for
from farspan.kv_store.tiers.capped_folder import FILL
from farspan.model_worker.config.worker import GIB, WorkerConfig
from farspan.model_worker.host.memory import format_bytes

_USUAL_HOST_CACHE_BYTES = 4 * GIB  # cached prefixes fill whatever they are given, and the machine has other uses
_FILE_OVERHEAD = 1.01  # headers and checksums
_SPARE_PAGES = 512  # beside a sequence of the greatest length, so that short requests are still served


@dataclass(frozen=True, slots=True)
class Capacity:
    num_pages: int
    max_model_len: int


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a rank's shard of a model needs of its device."""

    weight_bytes: int
    page_bytes: int  # over all layers
    max_positions: int
    tower_working_bytes: int = 0  # on a GPU, while the largest image or video segment is encoded
    offloaded_bytes: int = 0  # the part of a block that its page has no room for

    @property
    def block_bytes(self) -> int:
        return self.page_bytes + self.offloaded_bytes

    def host_blocks(self, config: WorkerConfig) -> int:
        return config.host_tier_bytes // self.block_bytes

    def disk_blocks(self, config: WorkerConfig) -> int:
        """What the folder is sure to keep, if no other worker shares it."""
        return int(FILL * config.disk_tier_bytes / (_FILE_OVERHEAD * self.block_bytes * config.tensor_parallel_size))

    def num_pages(self, config: WorkerConfig, cache_bytes: int) -> int:
        """If pages hold only part of their blocks, the last tier must have room for them all."""
        num_pages = max(0, cache_bytes) // self.page_bytes
        if self.offloaded_bytes:
            return min(num_pages, self.disk_blocks(config) if config.kv_offload_dir else self.host_blocks(config))
        return num_pages

    def check_fits(self, config: WorkerConfig, available_bytes: int, place: str) -> None:
        """Refuse, before any weight is read, what cannot fit in `available_bytes`."""
        self.check_tiers(config)
        cache_bytes = config.kv_cache_memory_bytes or blocks_for(config.max_model_len or 1) * self.page_bytes
        if self.weight_bytes + cache_bytes > available_bytes:
            flag = "--kv-cache-memory-bytes" if config.kv_cache_memory_bytes else "--max-model-len"
            asked = config.kv_cache_memory_bytes or config.max_model_len
            cache = f" and the KV cache {format_bytes(cache_bytes)} ({flag})" if asked else ""
            raise StartupError(
                f"too little memory: the weights need {format_bytes(self.weight_bytes)}{cache}, "
                f"but {place} has {format_bytes(available_bytes)} available"
            )

    def check_tiers(self, config: WorkerConfig) -> None:
        sizes = {"--kv-offloading-size": self.host_blocks(config)} if config.kv_offloading_size else {}
        if config.kv_offload_dir:
            sizes["--kv-offload-dir-size"] = self.disk_blocks(config)
        for flag, num_blocks in sizes.items():
            if num_blocks == 0:
                raise StartupError(f"{flag} has no room for one block, of {format_bytes(self.block_bytes)} a rank")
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
        size = min(max(wanted, _USUAL_HOST_CACHE_BYTES), room_bytes // 2)
        return max(size, min(wanted, room_bytes)) if config.max_model_len else size

    def capacity(self, config: WorkerConfig, cache_bytes: int) -> Capacity:
        num_pages = self.num_pages(config, cache_bytes)
        needed = blocks_for(config.max_model_len or 1)
        if num_pages < needed:
            what = f"--max-model-len {config.max_model_len}" if config.max_model_len else "a single page"
            source = "--kv-cache-memory-bytes gives" if config.kv_cache_memory_bytes else "there is room for"
            raise StartupError(
                f"too little memory for the KV cache: {what} needs {format_bytes(needed * self.page_bytes)}, "
                f"but {source} {format_bytes(cache_bytes)}, which holds {num_pages * PAGE_SIZE} tokens"
            )
        return Capacity(num_pages, config.max_model_len or min(self.max_positions, num_pages * PAGE_SIZE))
