"""The KV cache's tiers below the device: host memory and disk."""
