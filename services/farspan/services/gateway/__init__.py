"""The gateway service: one request pipeline behind the public gRPC and HTTP APIs."""
