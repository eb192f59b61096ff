"""Matrix products with packed weights, gated MLPs and embedding lookup."""
