"""Starts, watches and restarts the services of `farspan serve`."""
