"""`farspan train-draft`: distils an EAGLE3 draft from a model's own replies."""
