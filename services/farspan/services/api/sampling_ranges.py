"""The allowed values of the numeric sampling settings, for requests and for a checkpoint's defaults alike."""

import math
from dataclasses import dataclass

from farspan.protos.v1.inference_pb2 import SamplingParams
from farspan.rpc.errors import invalid

MAX_LOGPROBS = 20


@dataclass(frozen=True, slots=True)
class Range:
    low: float
    high: float = math.inf
    low_allowed: bool = True

    def check(self, param: str, value: float) -> None:
        if math.isfinite(value) and self.low <= value <= self.high and (self.low_allowed or value > self.low):
            return
        wanted = f"at least {self.low}" if self.low_allowed else f"above {self.low}"
        if self.high < math.inf:
            wanted += f" and at most {self.high}"
        elif not math.isfinite(value):
            wanted = f"finite and {wanted}"
        raise invalid(param, f"must be {wanted}, not {value}")


RANGES = {
    "temperature": Range(0),
    "top_k": Range(-1),
    "top_p": Range(0, 1, low_allowed=False),
    "min_p": Range(0, 1),
    "repetition_penalty": Range(0, low_allowed=False),
    "presence_penalty": Range(-2, 2),
    "frequency_penalty": Range(-2, 2),
    "min_tokens": Range(0),
    "max_tokens": Range(1),
    "n": Range(1),
    "logprobs": Range(0, MAX_LOGPROBS),
}
LOGIT_BIAS_RANGE = Range(-100, 100)


def check_ranges(params: SamplingParams) -> None:
    for field, value in params.ListFields():
        if field.name in RANGES:
            RANGES[field.name].check(field.name, value)
