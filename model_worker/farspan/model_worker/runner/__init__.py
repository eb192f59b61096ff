"""The model runner: from a step's chunks to its sampled tokens."""
