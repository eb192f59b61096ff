"""What every service shares and that needs no gRPC: errors, limits, logs and the request's context."""
