"""The contract of the sampling kernels.

All implementations reduce a row's filters to one *cut*: a threshold logit, and the id of the last token kept among
those that equal it. They find it by narrowing a range of logits while adding fixed-point integer masses, so no sum
depends on how the row is split. A row that holds NaN or +inf, or only -inf, has no distribution and *fails*.
"""

from typing import Protocol

from torch import Tensor

from farspan.kernels.interface.sampling_settings import Settings


class SamplingKernels(Protocol):
    """A back end's sampler. `logits` are read-only contiguous float32 [rows, vocabulary], with at least one row."""

    def keep_mask(self, logits: Tensor, settings: Settings) -> Tensor:
        """Which tokens pass the filters. A failed row keeps none. Takes 16-bit logits too; no row may be greedy."""

    def draw(self, logits: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
        """Sampled token ids (int64) and which rows failed; those get token 0.

        A row samples the kept token with the largest mass / -log(1 - u), which is the Gumbel-max rule. The uniform
        number u is a hash of the row's key and the token's id.
        """

    def logprobs(
        self, logits: Tensor, settings: Settings, token_ids: Tensor, width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """At temperature 1: the logprobs of `token_ids`, then the ids (int32) and logprobs of the likeliest tokens.

        The last two are [rows, width]. Entries that a row did not ask for, and all of a failed row's, are 0.
        """

    def penalize(self, logits: Tensor, settings: Settings, counts: Tensor) -> Tensor:
        """New logits, with the repetition penalty and then the other two applied. Finite logits stay finite.

        `counts` is int32 [slots, vocabulary]: twice a token's uses in the output, plus 1 if the prompt has it.
        """
