"""Quantized checkpoints: what their configs declare, how their tensors spell a format, and what a rank keeps."""
