"""The gateway's recent requests: their timings, and why the prefix cache missed. No text of theirs is kept."""
