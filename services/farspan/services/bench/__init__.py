"""A load generator for Farspan's gRPC API and for any OpenAI-compatible server."""

from farspan.services.bench.load import BenchConfig, run_benchmark
from farspan.services.bench.results import BenchResult, Percentiles
from farspan.services.bench.targets import BenchError

__all__ = ["BenchConfig", "BenchError", "BenchResult", "Percentiles", "run_benchmark"]
