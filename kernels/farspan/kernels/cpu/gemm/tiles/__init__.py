"""The micro-kernels of GEMMs, one module for each kind of multiply instruction or weight format."""
