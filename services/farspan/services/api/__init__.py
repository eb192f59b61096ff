"""The API's JSON and deltas, which the gateway and the client share."""
