"""What the gated delta rule of a linear attention layer computes, and the state that it keeps."""

from dataclasses import dataclass

import torch
from torch import Tensor

STATE_DTYPE = torch.float32

UNIT_LENGTH_EPS = 1e-6
"""Added to the sum of squares of a query or a key, before it is scaled to unit length."""


@dataclass(frozen=True, slots=True)
class DeltaRuleSpec:
    """One Gated DeltaNet layer's geometry. Each key head serves a run of neighbouring value heads."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4

    @property
    def conv_channels(self) -> int:
        """Those of q, k and v."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def projection_widths(self) -> tuple[int, ...]:
        """Column counts of the fused projection: q, k, v, the output gate z, then b and a, one for each head."""
        keys, values = self.num_key_heads * self.key_dim, self.num_value_heads * self.value_dim
        return keys, keys, values, values, self.num_value_heads, self.num_value_heads

    @property
    def state_values(self) -> int:
        """Of one sequence."""
        return self.num_value_heads * self.key_dim * self.value_dim + (self.conv_width - 1) * self.conv_channels


@dataclass(frozen=True, slots=True)
class DeltaRuleWeights:
    """A layer's small weights, all float32."""

    conv: Tensor  # [conv_width, conv_channels]; the last row multiplies the token's own input
    decay_rate: Tensor  # [value heads]: exp(A_log)
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True, slots=True)
class StateCache:
    """One layer's state pages. A block's page has the state after the last token of that block that was computed."""

    states: Tensor  # [pages, value heads, key_dim, value_dim] float32; the order within a head is the back end's
    conv: Tensor  # [pages, conv_width - 1, conv_channels] float32: the convolution's last inputs, oldest first
    drafts: Tensor  # [pages, max_drafts, sum(projection_widths)] activations, at position % max_drafts


def new_state_cache(
    spec: DeltaRuleSpec, num_pages: int, max_drafts: int, activation_dtype: torch.dtype, device: torch.device
) -> StateCache:
    def pages(*shape: int, dtype: torch.dtype = STATE_DTYPE) -> Tensor:
        return torch.empty((num_pages, *shape), dtype=dtype, device=device)

    return StateCache(
        pages(spec.num_value_heads, spec.key_dim, spec.value_dim),
        pages(spec.conv_width - 1, spec.conv_channels),
        pages(max_drafts, sum(spec.projection_widths), dtype=activation_dtype),
    )
