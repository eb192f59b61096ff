"""`farspan bench`."""

from argparse import Namespace

from farspan.services.cli.commands.common import API_KEY, SSL_CA_CERTS, values_of
from farspan.services.cli.flags import Command, Flag, size, switch

_FLAGS = (
    Flag(
        "--base-url",
        "grpc://HOST:PORT, grpcs://HOST:PORT, or an OpenAI-compatible server's URL",
        default="grpc://127.0.0.1:50051",
    ),
    API_KEY,
    SSL_CA_CERTS,
    Flag("--served-model-name", "the model to ask for; unset takes the first that the server lists"),
    Flag("--num-prompts", "requests to measure", size, 16),
    Flag("--max-concurrency", "the most requests open at once", size, 1),
    Flag("--request-rate", "mean requests a second, at Poisson times; unset sends each as soon as it may", float),
    Flag("--random-input-len", "tokens in each prompt", size, 128),
    Flag("--random-output-len", "tokens in each reply", size, 64),
    Flag("--num-warmups", "short requests to send first and not measure", size, 1),
    Flag("--temperature", "0 is greedy", float, 0.0),
    Flag("--seed", "repeats the prompts of an earlier run, which the server may have cached", int),
    Flag("--json", "print the result as JSON", switch, False),
)


def _run(args: Namespace) -> None:
    from farspan.services.bench import BenchConfig
    from farspan.services.cli.bench import run_bench

    values = values_of(_FLAGS, args)
    as_json = values.pop("json")
    run_bench(BenchConfig(**values), as_json)


COMMAND = Command("bench", "Measure a running server's throughput and latency.", _FLAGS, _run)
