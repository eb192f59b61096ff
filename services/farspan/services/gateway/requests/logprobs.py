"""A worker's packed logprobs, as clients get them."""

from collections.abc import Callable, Iterator, Sequence

from farspan.protos.v1.inference_pb2 import TokenLogprob
from farspan.protos.v1.worker_pb2 import RequestLogprobs

MIN_LOGPROB = -9999.0  # reported in place of anything lower, and of NaN

Row = tuple[float, Sequence[int], Sequence[float]]
"""A token's logprob, and the ids and logprobs of the likeliest tokens."""


def tokens_per_message(num_top: int) -> int:
    """So many take a few milliseconds to write, and stay well under the 4 MiB that a gRPC client accepts."""
    return min(1024, 2048 // (1 + num_top))


def unpack(packed: RequestLogprobs) -> Iterator[Row]:
    top_ids, top_logprobs = packed.top_token_ids[:], packed.top_logprobs[:]
    width = len(top_ids) // len(packed.logprobs)
    for row, logprob in enumerate(packed.logprobs):
        span = slice(row * width, (row + 1) * width)
        yield logprob, top_ids[span], top_logprobs[span]


def add_logprob(add: Callable[..., TokenLogprob], token: int, row: Row, token_bytes: list[bytes]) -> TokenLogprob:
    """`add` is that of a repeated field. A model may have more ids than `token_bytes`."""
    logprob, top_ids, top_logprobs = row
    data = token_bytes[token] if token < len(token_bytes) else b""
    entry = add(token_id=token, token_bytes=data, logprob=logprob if logprob > MIN_LOGPROB else MIN_LOGPROB)
    for other, logprob in zip(top_ids, top_logprobs, strict=True):
        add_logprob(entry.top.add, other, (logprob, (), ()), token_bytes)
    return entry
