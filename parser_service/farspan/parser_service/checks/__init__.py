"""Checks finished content and arguments against the rules that a grammar may have enforced only in part."""
