"""The allowed values of the numeric sampling parameters. The gateway and the worker both check against them."""

import math
from dataclasses import dataclass

MAX_LOGPROBS = 20


@dataclass(frozen=True, slots=True)
class Range:
    """An interval of finite numbers."""

    low: float
    high: float = math.inf
    includes_low: bool = True

    def problem(self, value: float) -> str | None:
        """Why `value` is outside, worded to follow the parameter's name. None if it is inside."""
        is_finite = abs(value) < math.inf
        if is_finite and self.low <= value <= self.high and (self.includes_low or value > self.low):
            return None
        wanted = f"at least {self.low}" if self.includes_low else f"above {self.low}"
        if self.high < math.inf:
            wanted += f" and at most {self.high}"
        elif not is_finite:
            wanted = f"finite and {wanted}"
        return f"must be {wanted}, not {value}"


SAMPLING_RANGES = {
    "temperature": Range(0),
    "top_k": Range(0),
    "top_p": Range(0, 1, includes_low=False),
    "min_p": Range(0, 1),
    "repetition_penalty": Range(0, includes_low=False),
    "presence_penalty": Range(-2, 2),
    "frequency_penalty": Range(-2, 2),
    "min_tokens": Range(0),
    "max_tokens": Range(1),
    "n": Range(1),
    "logprobs": Range(0, MAX_LOGPROBS),
}
BIAS_RANGE = Range(-100, 100)  # of each value of logit_bias
