"""`farspan bench`."""

from argparse import Namespace
from pathlib import Path

from farspan.services.cli.commands.common import API_KEY, SSL_CA_CERTS, values_of
from farspan.services.cli.flags import Command, Flag, section, size, switch

_FLAGS = (
    Flag(
        "--base-url",
        "grpc://HOST:PORT, grpcs://HOST:PORT, or an OpenAI-compatible server's URL",
        default="grpc://127.0.0.1:50051",
    ),
    API_KEY,
    SSL_CA_CERTS,
    Flag("--served-model-name", "the model to ask for; unset takes the first that the server lists"),
    Flag("--dataset-name", "random token ids, sharegpt to replay conversations, or gsm8k to score", default="random"),
    Flag("--dataset-path", "the JSON or JSON Lines file for sharegpt or gsm8k", Path),
    Flag("--num-prompts", "the prompts, conversations or questions to send; unset is 16, or all for gsm8k", size),
    Flag("--max-concurrency", "the most requests open at once", size, 1),
    Flag("--request-rate", "mean requests/s, with Poisson arrivals; unset sends each as soon as possible", float),
    Flag("--num-warmups", "short requests to send first and not measure", size, 1),
    Flag("--temperature", "0 is greedy", float, 0.0),
    Flag("--seed", "fixes the prompts, the choice of conversations, the arrival times and the sampling", int),
    Flag("--json", "print the result as JSON", switch, False),
    *section(
        "with --dataset-name random",
        Flag("--random-input-len", "tokens in each prompt", size, 128),
        Flag("--random-output-len", "tokens in each reply", size, 64),
    ),
    *section(
        "with --dataset-name sharegpt",
        Flag("--max-turns", "the most turns of a conversation to send, one after another", size, 1),
        Flag("--sharegpt-output-len", "tokens in each reply; unset takes the recorded reply's", size),
        Flag("--max-model-len", "leave out turns that would pass this many tokens; unset asks the server", size),
        Flag("--tokenizer", "a hub name or folder to count tokens with; unset takes the served model's"),
    ),
    *section(
        "with --dataset-name gsm8k",
        Flag("--num-shots", "solved examples before each question", size, 5),
        Flag("--shots-path", "a file to take them from; unset takes the last of --dataset-path, unscored", Path),
        Flag("--max-tokens", "the most tokens in a reply, reasoning included", size, 256),
        Flag("--use-chat-completions", "ask through the chat template, with the examples as turns", switch, False),
    ),
)


def _run(args: Namespace) -> None:
    from farspan.services.bench import BenchConfig
    from farspan.services.cli.bench_report import run_bench

    values = values_of(_FLAGS, args)
    as_json = values.pop("json")
    run_bench(BenchConfig(**values), as_json)


COMMAND = Command("bench", "Measure a running server's throughput, latency or accuracy.", _FLAGS, _run)
