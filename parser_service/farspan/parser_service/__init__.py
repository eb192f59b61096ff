"""Turns a model's output into text as it arrives."""
