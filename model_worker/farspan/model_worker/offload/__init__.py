"""The KV cache below the device: whole blocks in host memory and on disk, and sparse layers paged in from them."""
