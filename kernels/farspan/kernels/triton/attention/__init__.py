"""Dense causal attention over the paged cache."""
