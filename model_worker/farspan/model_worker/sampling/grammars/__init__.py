"""Compiles grammars with llguidance, and limits the length of the reasoning."""
