"""GEMMs with packed weights, and embedding lookup."""
