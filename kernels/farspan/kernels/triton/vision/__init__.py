"""The ops of vision towers: biased products, LayerNorm and bidirectional attention."""
