"""Writes what a request demands of its output as a Lark grammar for llguidance, and as checks for the parser."""
