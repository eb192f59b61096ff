"""The parser service: detokenizing, stop strings and gRPC."""
