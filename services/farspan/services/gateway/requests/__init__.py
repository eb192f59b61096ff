"""A request's state in the gateway."""
