"""Temperature, brought into the range where float32 can apply it."""

GREEDY_BELOW = 1e-5
_HIGHEST = 1e30  # already uniform over any real logits, and its reciprocal is still a normal float32


def effective_temperature(temperature: float) -> float:
    """0, which means greedy, for a vanishingly small temperature."""
    return 0.0 if temperature < GREEDY_BELOW else min(temperature, _HIGHEST)
