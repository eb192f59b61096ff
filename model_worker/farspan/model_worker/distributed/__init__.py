"""Ranks: starting and joining them, collectives, and calls from the leader to its followers."""
