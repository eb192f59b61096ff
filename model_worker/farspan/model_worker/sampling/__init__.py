"""Turns a step's logits into tokens. `params` imports no torch, so the scheduler can hold a request's settings."""

from typing import TYPE_CHECKING

from farspan.model_worker.sampling.params import SamplingParams

if TYPE_CHECKING:
    from farspan.model_worker.sampling.sampler import Sampled, Sampler, SamplingState

__all__ = ["Sampled", "Sampler", "SamplingParams", "SamplingState"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from farspan.model_worker.sampling import sampler

    return getattr(sampler, name)
