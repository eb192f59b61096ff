"""Exact, sort-free top-k, top-p and min-p. `keep_mask` is public; the modules beside it are internal."""

from farspan.kernels.sampling.mask import keep_mask

__all__ = ["keep_mask"]
