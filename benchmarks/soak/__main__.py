"""256 clients against a real `farspan serve`, on loopback, while its services are killed. It exits with 1 on a problem.

The server has two workers on a tiny random M3 with a vision tower, a Redis, and a cache that is too small for the load.
Every request is seeded, and is first run alone on a cold cache. Then half of the clients use HTTP and half gRPC. They
send chats, next turns, several choices, stop strings, forced tool calls after reasoning, images and bad requests, and
some read slowly, set deadlines or cancel. The abusers of `benchmarks.services.neighbours` join the calm rounds, scaled
down. The checks:

- A request ends once, with its usage or one error. It fails only if it is bad, its deadline passes, the gateway is
  down, or it arrives when there is no worker. No service logs a traceback, or ends unbidden.
- A reply's tokens, logprobs, reasoning, content and calls are those of its solo run, or a prefix if it was cut off.
- Each kind of client had its effect, and each fault caught requests in mid-flight.
- After each round every block is free, and no service has an object, a task or a file of a request left. A thread that
  is added to each process counts them.
- Memory is flat. The first calm round fills the caches. From the second to the last, in each process at rest, Python's
  heap may gain less than one block a request, and the resident size less than 10%.

The faults follow the calm rounds: SIGKILL to each service, and while time remains, both workers at once, SIGSTOP and
SIGTERM. About --duration 300 takes in all of them. The seed fixes the requests and the habits, but not their timing.

python -m benchmarks.soak [--duration S] [--seed N] [-- FLAGS OF FARSPAN SERVE]
"""

import argparse
import sys
from collections.abc import Iterator

import uvloop

from benchmarks.soak.crowd import SIGHTS
from benchmarks.soak.deployment import SERVICES, SoakError
from benchmarks.soak.run import Plan, Report, Rest, soak

NUM_CALM_ROUNDS = 5
CALM_SHARE = 0.35
MAX_BLOCKS_PER_REQUEST = 1.0
MAX_RESIDENT_GROWTH = 0.1


def growth(name: str, first: Rest, last: Rest) -> tuple[float, float]:
    """In Python's heap blocks for each request, and as a share of the resident size."""
    before, after = first.censuses[name], last.censuses[name]
    num_blocks = (after["heap blocks"] - before["heap blocks"]) / (last.num_requests - first.num_requests)
    return num_blocks, after["resident bytes"] / before["resident bytes"] - 1


def judge_memory(rests: list[Rest]) -> Iterator[str]:
    """Prints each service's curve, and yields the problems."""
    print(f"\n{'MB at rest, after requests':34}", *(f"{rest.num_requests:7}" for rest in rests), "(the last: faults)")
    for name in SERVICES:
        num_blocks, share = growth(name, rests[1], rests[NUM_CALM_ROUNDS - 1])
        sizes = (f"{rest.censuses[name]['resident bytes'] / 1e6:7.1f}" for rest in rests)
        print(f"{name:34}", *sizes, f"{share:+.1%}, {num_blocks:+.2f} heap blocks a request")
        if num_blocks >= MAX_BLOCKS_PER_REQUEST or share >= MAX_RESIDENT_GROWTH:
            yield f"the memory of {name} grows"


def print_counts(report: Report) -> None:
    crowd = report.crowd
    print(f"{crowd.endings.total()} requests, {crowd.peak_open} at once:", end=" ")
    print(", ".join(f"{count} {ending}" for ending, count in crowd.endings.most_common()))
    print(f"{report.num_preemptions} preemptions in the calm rounds\n\n{'':34}{'HTTP':>8}{'gRPC':>8}")
    for row in dict(SIGHTS):
        print(f"{row:34}{crowd.seen[row, 'HTTP']:8}{crowd.seen[row, 'gRPC']:8}")
    print(f"\n{'':34}{'caught':>8}{'over in':>10}")
    for blow in report.blows:
        print(f"{blow.fault!s:34}{blow.num_witnesses:8}{blow.recovery_s:8.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--duration", type=float, default=100, help="seconds of load, at least")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    calm_s = CALM_SHARE * args.duration
    try:
        plan = Plan(args.seed, 12, NUM_CALM_ROUNDS, calm_s / NUM_CALM_ROUNDS, args.duration - calm_s, args.flags)
        report = uvloop.run(soak(plan))
    except SoakError as error:
        sys.exit(str(error))
    print_counts(report)
    if len(report.rests) >= NUM_CALM_ROUNDS:
        report.problems.update(judge_memory(report.rests))
    print(f"\n{report.problems.total()} problems")
    for problem, count in report.problems.most_common():
        print(f"{count:6} x {problem}")
    sys.exit(bool(report.problems))


if __name__ == "__main__":
    main()
