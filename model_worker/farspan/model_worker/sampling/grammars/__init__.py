"""Compiles grammars with xgrammar, which is imported when the first one is asked for."""
