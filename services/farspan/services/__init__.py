"""The gateway, the preprocessor, the command line and the Python client."""
