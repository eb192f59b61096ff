"""Checks the sampling parameters of a request, or a checkpoint's defaults, and raises `RequestError`."""

from dataclasses import dataclass

from farspan.common.sampling_ranges import BIAS_RANGE, MAX_LOGPROBS, SAMPLING_RANGES, Range
from farspan.protos.v1.inference_pb2 import SamplingParams
from farspan.rpc.errors import invalid


@dataclass(frozen=True, slots=True)
class RangeCheck:
    allowed: Range

    def check(self, param: str, value: float) -> None:
        if problem := self.allowed.problem(value):
            raise invalid(param, problem)


# These take more values than a worker does, and the gateway translates them.
_WIDER = {"top_k": Range(-1), "top_p": Range(0, 1), "max_tokens": Range(0), "prompt_logprobs": Range(0, MAX_LOGPROBS)}
RANGES = {name: RangeCheck(allowed) for name, allowed in (SAMPLING_RANGES | _WIDER).items()}
LOGIT_BIAS_RANGE = RangeCheck(BIAS_RANGE)


def check_ranges(params: SamplingParams) -> None:
    for field, value in params.ListFields():
        if field.name in RANGES:
            RANGES[field.name].check(field.name, value)
