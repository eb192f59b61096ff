"""The worker's gRPC service."""
