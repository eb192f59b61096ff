"""KV cache bookkeeping: block hashes, the page pool, the offload tiers and the prefix index."""
