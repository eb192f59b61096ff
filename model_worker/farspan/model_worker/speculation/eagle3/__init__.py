"""EAGLE3: a one-layer draft model that reads the hidden states of its target."""
