"""Offline inference: a private server for the length of a script or a batch file."""

from farspan.common.errors import StartupError
from farspan.rpc.errors import RequestError
from farspan.services.offline.llm import LLM

__all__ = ["LLM", "RequestError", "StartupError"]
