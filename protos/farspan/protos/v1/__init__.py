"""The protobuf package `farspan.v1`."""
