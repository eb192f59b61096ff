"""Each op in plain torch: the oracle for the CPU and Triton kernels."""
