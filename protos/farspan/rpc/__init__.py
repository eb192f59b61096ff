"""The gRPC plumbing that every service shares: servers, channels, authentication and errors."""
