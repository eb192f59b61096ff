"""Commands that use the worker's parts without serving."""
