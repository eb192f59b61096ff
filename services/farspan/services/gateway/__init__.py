"""The front door: one request pipeline, reached over gRPC and HTTP."""
