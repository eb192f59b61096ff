"""`min_tokens`: stop tokens cannot be sampled while the output is too short."""

import math
from dataclasses import dataclass

from farspan.model_worker.sampling.logit_bias import Bias, bias_of
from farspan.model_worker.sampling.params import SamplingParams


@dataclass(frozen=True, slots=True)
class StopBan:
    bias: Bias
    end_position: int  # the first position that may hold a stop token


def stop_ban_of(params: SamplingParams, prompt_len: int) -> StopBan | None:
    bias = bias_of(dict.fromkeys(params.stop_token_ids, -math.inf)) if params.min_tokens else None
    return None if bias is None else StopBan(bias, prompt_len + params.min_tokens)
