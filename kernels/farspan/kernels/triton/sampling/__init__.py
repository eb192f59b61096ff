"""Top-k, top-p, min-p, penalties and logprobs."""
