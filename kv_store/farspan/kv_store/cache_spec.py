"""What one layer keeps in the KV cache."""

from dataclasses import dataclass

from farspan.kv_store.block_pool import blocks_for


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """The cache of a layer that keeps every token."""

    values_per_token: int
    sparse_values_per_token: int = 0  # those of them that are read only for selected blocks, and so may be offloaded

    def pages_for(self, num_tokens: int) -> int:
        """The pages that a sequence of this length holds."""
        return blocks_for(num_tokens)
