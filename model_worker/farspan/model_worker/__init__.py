"""The model worker: token ids in, token ids out."""
