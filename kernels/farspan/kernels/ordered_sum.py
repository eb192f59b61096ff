"""The order in which the ranks' partial results are added, on every back end."""

import torch
from torch import Tensor


def ordered_sum(partials: Tensor) -> Tensor:
    """The sum over the first axis, in float32 and rounded once. The upper half is added to the lower, repeatedly."""
    if (count := len(partials)) == 1:
        return partials[0]
    total = partials.to(torch.float32, copy=True)
    while count > 1:
        half = count // 2
        total[:half].add_(total[count - half : count])
        count -= half
    return total[0].to(partials.dtype)


def summed(hidden_states: Tensor | None) -> Tensor | None:
    """The [tokens, hidden] form of what `Ops.rms_norm` takes."""
    return ordered_sum(hidden_states) if hidden_states is not None and hidden_states.dim() == 3 else hidden_states
