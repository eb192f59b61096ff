"""The GEMM for every `WeightFormat` but MXFP8, with the format as a compile-time parameter."""
