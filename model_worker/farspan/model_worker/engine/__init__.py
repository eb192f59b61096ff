"""The step loop, and the thread that drives it."""
