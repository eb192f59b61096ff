"""Writes what a request demands of its output as an xgrammar structural tag, for the worker to enforce."""
