"""The gRPC contracts. `protos/generate.py` makes the Python modules from the .proto files beside them."""
