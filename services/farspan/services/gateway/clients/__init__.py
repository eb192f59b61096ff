"""The gateway's gRPC clients of the other three services."""
