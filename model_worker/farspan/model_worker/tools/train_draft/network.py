"""The draft as torch can differentiate it, unrolled over its own draft tokens as it will be in use."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from farspan.kernels.specs import cdiv
from farspan.model_worker.layers.rotary import Rotary
from farspan.model_worker.speculation.eagle3.model import Eagle3Model
from farspan.model_worker.speculation.eagle3.spec import EMBEDDING, HEAD, LAYER, OFFSETS, DraftSpec


@dataclass(frozen=True, slots=True)
class Batch:
    """Sequences end to end. An entry has a token's aux hidden states and the next token, and predicts a third."""

    aux_states: Tensor  # [entries, aux layers * hidden]
    token_ids: Tensor  # [entries]
    positions: Tensor  # [entries]
    lengths: list[int]  # entries of each sequence
    is_scored: Tensor  # [entries] bool: it predicts a token of a reply; never true of a sequence's last entry
    labels: Tensor  # [entries] the token predicted, in the draft's vocabulary, or -1
    top_ids: Tensor  # [entries, width] the target's likeliest, in the draft's vocabulary
    top_probabilities: Tensor  # [entries, width]; 0 for a token that the draft lacks


class DraftNetwork:
    """A trainable draft with `fc_norm` and `norm_output`. Its embedding and head are the target's, and frozen."""

    def __init__(self, spec: DraftSpec, embedding: Tensor, head: Tensor, final_norm: Tensor) -> None:
        self._spec, self._embedding, self._head = spec, embedding, head
        self._rotary = Rotary(spec.rope, head.device)
        starts = _starting_weights(spec) | {"norm.weight": final_norm.clone()}
        self.weights = {name: nn.Parameter(start.to(head.device)) for name, start in starts.items()}

    def unroll(self, batch: Batch, depth: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each step of drafting: the entries that it stands in for, and its logits for them.

        A later step is followed only from draft tokens that were right, since only those matter in use.
        """
        aux_states = batch.aux_states.split(self._spec.target_hidden_size, dim=1)
        fused = torch.cat([self._norm(state, f"fc_norm.{number}") for number, state in enumerate(aux_states)], dim=1)
        states = linear(fused, self.weights["fc.weight"])
        x = self._input(batch.token_ids, states)
        context = self._heads(x, "k", batch.positions), self._heads(x, "v")
        origins = batch.is_scored.nonzero()[:, 0]
        x, states = x[origins], states[origins]
        chain: list[tuple[Tensor, Tensor]] = []  # each origin's keys and values from the later steps
        for step in range(depth):
            entries = origins + step
            if step:
                x = self._input(batch.token_ids[entries], states)
                chain.append((self._heads(x, "k", batch.positions[entries]), self._heads(x, "v")))
            queries = self._heads(x, "q", batch.positions[entries])
            states = self._finish(states, self._attend(queries, origins, batch.lengths, context, chain))
            logits = linear(states, self._head)
            yield entries, logits
            kept = ((logits.argmax(1) == batch.labels[entries]) & batch.is_scored[entries + 1]).nonzero()[:, 0]
            if not len(kept):
                return
            origins, states, chain = origins[kept], states[kept], [(key[kept], value[kept]) for key, value in chain]

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return rms_norm(x, x.shape[1:], self.weights[f"{name}.weight"], self._spec.norm_eps)

    def _project(self, x: Tensor, name: str) -> Tensor:
        return linear(x, self.weights[f"{LAYER}{name}_proj.weight"])

    def _input(self, token_ids: Tensor, states: Tensor) -> Tensor:
        embedded = self._norm(self._embedding[token_ids], f"{LAYER}input_layernorm")
        return torch.cat([embedded, self._norm(states, f"{LAYER}hidden_norm")], dim=1)

    def _heads(self, x: Tensor, part: str, positions: Tensor | None = None) -> Tensor:
        """[rows, KV heads, heads of a group, channels], rotated if there are positions."""
        attention = self._spec.attention
        heads = self._project(x, f"self_attn.{part}").view(len(x), attention.num_kv_heads, -1, attention.head_dim)
        if positions is None:
            return heads
        cos, sin = self._rotary.cos_sin(positions)[:, None, None].chunk(2, dim=-1)
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def _attend(
        self,
        queries: Tensor,
        origins: Tensor,
        lengths: list[int],
        context: tuple[Tensor, Tensor],
        chain: list[tuple[Tensor, Tensor]],
    ) -> Tensor:
        """Each query sees its sequence's entries up to its origin, and its own chain."""
        queries = queries * self._spec.attention.scale
        ends = torch.tensor(lengths, device=origins.device).cumsum(0)
        counts = torch.bincount(torch.bucketize(origins, ends, right=True), minlength=len(lengths)).tolist()
        own = torch.cat([queries[..., :0], *((queries * key).sum(-1, keepdim=True) for key, _ in chain)], dim=-1)
        keys, values = (tensor[:, :, 0].split(lengths) for tensor in context)
        mixed, own_shares, start = [], [], 0
        for query, last, own_scores, key, value in zip(
            queries.split(counts), origins.split(counts), own.split(counts), keys, values, strict=True
        ):
            unseen = torch.arange(start, start + len(key), device=last.device) > last[:, None]
            scores = torch.einsum("qhgc,khc->qhgk", query, key).masked_fill(unseen[:, None, None], -torch.inf)
            shares = torch.cat([scores, own_scores], dim=-1).softmax(-1)
            mixed.append(torch.einsum("qhgk,khc->qhgc", shares[..., : len(key)], value))
            own_shares.append(shares[..., len(key) :])
            start += len(key)
        result = torch.cat(mixed)
        for share, (_, value) in zip(torch.cat(own_shares).unbind(-1), chain, strict=True):
            result = result + share[..., None] * value
        return result.flatten(1)

    def _finish(self, states: Tensor, mixed: Tensor) -> Tensor:
        states = states + self._project(mixed, "self_attn.o")
        x = self._norm(states, f"{LAYER}post_attention_layernorm")
        states = states + self._project(silu(self._project(x, "mlp.gate")) * self._project(x, "mlp.up"), "mlp.down")
        return self._norm(states, "norm")


def _starting_weights(spec: DraftSpec) -> dict[str, Tensor]:
    """The newest token reaches the residual stream only through attention, so most KV heads begin by attending to it.

    A query that equals its key does that. Left to itself, training takes long to find it.
    """
    stored = Eagle3Model(spec).tensor_shapes()
    shapes = {name: shape for name, shape in stored.items() if name not in (EMBEDDING, HEAD, OFFSETS)}
    weights = {
        name: torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * (0.5 * shape[1] ** -0.5)
        for name, shape in shapes.items()
    }
    heads = spec.attention
    queries = weights[f"{LAYER}self_attn.q_proj.weight"].view(heads.num_kv_heads, heads.group_size, heads.head_dim, -1)
    keys = weights[f"{LAYER}self_attn.k_proj.weight"].view(heads.num_kv_heads, heads.head_dim, -1)
    count = cdiv(2 * heads.num_kv_heads, 3)
    keys[:count] *= 2.4
    queries[:count, 0] = keys[:count]
    return weights
