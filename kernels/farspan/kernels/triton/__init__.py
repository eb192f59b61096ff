"""What the Triton kernels share: the description of the chip, and small device functions."""
