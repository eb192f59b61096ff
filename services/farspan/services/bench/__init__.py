"""A load generator for Farspan's gRPC API and for any OpenAI-compatible server."""

from farspan.services.bench.config import BenchConfig
from farspan.services.bench.load import run_benchmark
from farspan.services.bench.results import BenchResult, Percentiles, Score
from farspan.services.bench.targets import BenchError

__all__ = ["BenchConfig", "BenchError", "BenchResult", "Percentiles", "Score", "run_benchmark"]
