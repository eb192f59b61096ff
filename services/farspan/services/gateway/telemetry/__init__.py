"""The gateway's metrics and the root span of a request's trace."""
