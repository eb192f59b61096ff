"""What the Triton kernels share: the description of the chip, tile sizes and small device functions."""
