"""What the services carry over 256 streams when the model costs nothing, and what tracing adds.

The gateway, preprocessor, parser and worker are real processes; only the worker's engine is scripted, and gives each
stream a token every --step-ms. The client is `farspan bench`, on the same cores. A round is 256 requests at once, and
its rate counts from the first request sent to the last token read. Two sets of services run, one of them exporting
every span to an OTLP endpoint, and take rounds in turn.

A few per cent is within the noise of a long round. So tracing's cost is also taken where it stands out: no span is made
for a token, so the CPU time that tracing adds to a request is measured over many rounds of two-token replies, and set
against the CPU time of a whole untraced request.

python -m benchmarks.services.streams [--output-tokens N] [--step-ms MS] [--short-rounds N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil

from benchmarks.harness.otlp_sink import receiving
from benchmarks.harness.servers import HOST, free_port, load, note, running
from benchmarks.serving.m3_mini import TOKENIZER
from farspan.services.bench import BenchResult

STREAMS = 256
INPUT_TOKENS = 1024
TARGET_RATE = 8530
TARGET_TRACING_COST = 0.03
EXPORT_DELAY_S = 0.5  # a tenth of the SDK's, so that a round's spans leave, and are paid for, within it
SPANS_PER_REQUEST = 6  # at least: the root, route, queue, prefill, decode and parse


@dataclass(frozen=True, slots=True)
class Services:
    urls: dict[str, str]
    processes: dict[str, psutil.Process]

    def cpu_s(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self.processes.items()}

    def round(self, api: str, output_tokens: int) -> tuple[BenchResult, dict[str, float]]:
        """The result, and each service's CPU time."""
        before = self.cpu_s()
        result = load(self.urls[api], STREAMS, INPUT_TOKENS, output_tokens, STREAMS)
        time.sleep(EXPORT_DELAY_S + 0.2)
        return result, {name: seconds - before[name] for name, seconds in self.cpu_s().items()}


@contextmanager
def services(step_ms: float, endpoint: str | None) -> Iterator[Services]:
    farspan, flags = [sys.executable, "-m", "farspan"], [f"--otlp-traces-endpoint={endpoint}"] * bool(endpoint)
    with ExitStack() as exits:
        folder = exits.enter_context(tempfile.TemporaryDirectory())
        address = {name: f"unix:{folder}/{name}" for name in ("worker", "preprocessor", "parser")}
        commands = {name: [*farspan, name, TOKENIZER, f"--listen={address[name]}", *flags] for name in address}
        scripted = [
            sys.executable,
            "-m",
            "benchmarks.harness.scripted_worker",
            TOKENIZER,
            address["worker"],
            str(step_ms),
        ]
        commands["worker"] = [*scripted, *filter(None, [endpoint])]
        processes = {}
        for name, command in commands.items():
            process = exits.enter_context(subprocess.Popen(command))
            exits.callback(process.terminate)
            processes[name] = psutil.Process(process.pid)
        grpc_port, links = free_port(), [f"--{name}-address={where}" for name, where in address.items()]
        gateway = exits.enter_context(running([*farspan, "gateway", f"--grpc-port={grpc_port}", *links, *flags]))
        gateway.memory.stop()
        (processes["gateway"],) = gateway.memory.processes
        yield Services({"gRPC": f"grpc://{HOST}:{grpc_port}", "HTTP": gateway.url}, processes)


def added_cpu_s(plain: Services, traced: Services, num_rounds: int) -> list[float]:
    """For one request, in each pair of short rounds."""
    differences = []
    for number in range(num_rounds):
        order = [(plain, -1), (traced, 1)][:: 1 if number % 2 else -1]
        differences.append(sum(sign * sum(it.round("HTTP", 2)[1].values()) for it, sign in order) / STREAMS)
    return differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output-tokens", type=int, default=1024)
    parser.add_argument("--step-ms", type=float, default=20)
    parser.add_argument("--short-rounds", type=int, default=12)
    args = parser.parse_args()
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = str(round(1000 * EXPORT_DELAY_S))

    with receiving() as sink, services(args.step_ms, None) as plain, services(args.step_ms, sink.endpoint) as traced:
        for stack in (plain, traced):
            for api in stack.urls:
                stack.round(api, 4)
        note("short rounds")
        added = added_cpu_s(plain, traced, args.short_rounds)
        print(f"{STREAMS} streams, {INPUT_TOKENS} tokens in and {args.output_tokens} out.")
        print(
            f"The worker offers {1000 * STREAMS / args.step_ms:,.0f} tokens a second; the target is {TARGET_RATE:,}.\n"
        )
        print("| API | Tracing | Tokens/s | Median TTFT, ms | CPU µs a token | Of those |\n" + "|---" * 6 + "|")
        request_cpu_s = {}
        for api, stack in (("gRPC", plain), ("gRPC", traced), ("HTTP", traced), ("HTTP", plain)):
            result, cpu_s = stack.round(api, args.output_tokens)
            assert result.ttft_ms
            if stack is plain:
                request_cpu_s[api] = sum(cpu_s.values()) / STREAMS
            each = {name: 1e6 * seconds / result.output_tokens for name, seconds in cpu_s.items()}
            shares = ", ".join(f"{name} {cost:.1f}" for name, cost in each.items())
            figures = f"{result.output_tokens_per_s:,.0f} | {result.ttft_ms.p50:.0f} | {sum(each.values()):.1f}"
            print(f"| {api} | {'off' if stack is plain else 'on'} | {figures} | {shares} |", flush=True)

        num_requests = STREAMS * (args.short_rounds + 4)
        spans_per_request = len(sink.spans()) / num_requests
        if spans_per_request < SPANS_PER_REQUEST:
            raise SystemExit(f"only {spans_per_request:.2f} spans a request arrived")
    low, median, high = (1000 * seconds for seconds in statistics.quantiles(added))
    print(f"\nTracing, {spans_per_request:.0f} spans, adds {median:.2f} ms of CPU to a request", end=" ")
    print(f"(quartiles {low:.2f} and {high:.2f}); the target is under {TARGET_TRACING_COST:.0%}.")
    for api, seconds in request_cpu_s.items():
        print(f"  {api}: {median / (1000 * seconds):.1%} of {1000 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
