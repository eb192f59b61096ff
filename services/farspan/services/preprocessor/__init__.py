"""Turns conversations and text into token ids and block hashes."""
