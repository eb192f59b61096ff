"""Per-head norm, rotary embedding and the write into the paged cache."""
