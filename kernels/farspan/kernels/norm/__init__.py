"""RMSNorm, fused with the residual update before it."""
