"""The gated delta rule in plain torch, a token at a time. The state is rounded to float32 after each."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from farspan.kernels.recurrent import UNIT_LENGTH_EPS, DeltaRuleSpec, DeltaRuleWeights, StateCache
from farspan.kernels.reference.norm import rms_norm
from farspan.kernels.specs import NO_PAGE, PAGE_SIZE, AttentionBatch


def gated_delta_rule(
    projected: Tensor,
    spec: DeltaRuleSpec,
    weights: DeltaRuleWeights,
    batch: AttentionBatch,
    num_drafts: Tensor,
    cache: StateCache,
) -> Tensor:
    out = projected.new_zeros(len(projected), spec.num_value_heads * spec.value_dim)
    starts = batch.query_starts.tolist()
    sequences = zip(batch.block_tables.tolist(), batch.seq_lens.tolist(), num_drafts.tolist(), strict=True)
    for (table, length, drafts), first, stop in zip(sequences, starts, starts[1:], strict=False):
        start = length - (stop - first)
        if first == stop:
            continue
        state, history = torch.zeros_like(cache.states[0]), torch.zeros_like(cache.conv[0])
        if start:
            page = table[(start - 1) // PAGE_SIZE]
            state, history = cache.states[page].clone(), cache.conv[page].clone()
        for row, position in enumerate(range(start, length), first):
            inputs = torch.cat([history, projected[None, row, : spec.conv_channels].float()])
            out[row], state = _step(inputs, projected[row].double(), state, spec, weights)
            history, page = inputs[1:], table[position // PAGE_SIZE]
            if position >= length - drafts:
                cache.drafts[page, position % cache.drafts.shape[1]] = projected[row]
            elif page != NO_PAGE and ((position + 1) % PAGE_SIZE == 0 or position + 1 == length - drafts):
                cache.states[page], cache.conv[page] = state, history
    return out


def _step(
    conv_inputs: Tensor, row: Tensor, state: Tensor, spec: DeltaRuleSpec, weights: DeltaRuleWeights
) -> tuple[Tensor, Tensor]:
    """One token's result, and the state after it."""

    def unit_heads(columns: Tensor) -> Tensor:
        heads = columns.view(-1, spec.key_dim).repeat_interleave(spec.num_value_heads // spec.num_key_heads, dim=0)
        return heads * (heads.square().sum(dim=1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()

    widths = list(spec.projection_widths)
    q, k, v = silu((conv_inputs.double() * weights.conv).sum(dim=0)).split(widths[:3])
    z, b, a = row.split(widths)[3:]
    q, k, v = unit_heads(q) * spec.key_dim**-0.5, unit_heads(k), v.view(-1, spec.value_dim)
    state = state.double() * (-weights.decay_rate * softplus(a + weights.dt_bias)).exp()[:, None, None]
    update = b.sigmoid()[:, None] * (v - torch.einsum("hkv,hk->hv", state, k))
    state = state + k[:, :, None] * update[:, None]
    normed = rms_norm(torch.einsum("hkv,hk->hv", state, q), weights.norm, weights.eps)
    return normed.flatten() * silu(z), state.float()
