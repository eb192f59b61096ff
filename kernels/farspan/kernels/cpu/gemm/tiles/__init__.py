"""The micro-kernels of matrix products, one module for each kind of multiply instruction or weight format."""
