"""The GPU back end, in Triton."""
