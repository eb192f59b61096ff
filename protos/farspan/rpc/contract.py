"""The version of the contracts between the gateway and the other services."""

# Raise it when the gateway comes to rely on a field or a call that older services would ignore.
CONTRACT_VERSION = 1
