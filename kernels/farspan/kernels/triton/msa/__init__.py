"""MiniMax Sparse Attention: block selection by the indexer, and attention over the selected blocks."""
