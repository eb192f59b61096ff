"""Runs a planned step on the device without ever waiting for it."""
