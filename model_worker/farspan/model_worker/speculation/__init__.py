"""Speculative decoding: guess several tokens, check them in one step, and keep those that the model would draw."""
