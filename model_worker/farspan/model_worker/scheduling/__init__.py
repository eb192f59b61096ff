"""What each step computes. Plain Python: no tensors, no model and no clock."""
