"""Speculative decoding: draft several tokens, verify them in one step, and keep those that the model would sample."""
