"""Checks the sampling parameters of a request, or a checkpoint's defaults, and raises `RequestError`."""

from dataclasses import dataclass

from farspan.common.sampling_ranges import BIAS_RANGE, SAMPLING_RANGES, Range
from farspan.protos.v1.inference_pb2 import SamplingParams
from farspan.rpc.errors import invalid


@dataclass(frozen=True, slots=True)
class RangeCheck:
    allowed: Range

    def check(self, param: str, value: float) -> None:
        if problem := self.allowed.problem(value):
            raise invalid(param, problem)


# Clients may also turn top_k off with -1, which the gateway passes on as 0.
RANGES = {name: RangeCheck(allowed) for name, allowed in (SAMPLING_RANGES | {"top_k": Range(-1)}).items()}
LOGIT_BIAS_RANGE = RangeCheck(BIAS_RANGE)


def check_ranges(params: SamplingParams) -> None:
    for field, value in params.ListFields():
        if field.name in RANGES:
            RANGES[field.name].check(field.name, value)
