"""Matrix products with packed weights, and embedding lookup."""
