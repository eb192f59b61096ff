"""The gateway's metrics, its log of errors, and the root span of a request's trace."""
