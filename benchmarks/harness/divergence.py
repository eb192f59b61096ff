"""A model's next-token distributions on real text, and how far one set of them is from another."""

import math
from pydoc_data.topics import topics

import torch
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE, AttentionBatch
from farspan.model_worker.layers.batch import ForwardBatch
from farspan.model_worker.models.decoder import CausalLM

SECTIONS = {name: topics[name] for name in ("execmodel", "types", "import", "formatstrings")}
"""Parts of Python's reference manual, which ships with the interpreter."""


def next_token_logprobs(decoder: CausalLM, token_ids: Tensor) -> Tensor:
    length, positions = len(token_ids), torch.arange(len(token_ids))
    pages = torch.arange(-(-length // PAGE_SIZE), dtype=torch.int32)
    attention = AttentionBatch(pages.new_tensor([0, length]), pages.new_tensor([length]), pages[None], length, length)
    hidden = decoder.forward(ForwardBatch(token_ids, positions, positions, attention), decoder.new_caches(len(pages)))
    return decoder.logits(hidden.hidden_states).log_softmax(dim=1)


def divergences(exact: Tensor, other: Tensor, depth: float = math.inf) -> Tensor:
    """KL(exact || other) at each position, in nats. In the ratio, no token is over `depth` below the likeliest."""
    first, second = (it.maximum(it.amax(dim=1, keepdim=True) - depth) for it in (exact, other))
    return first.sub_(second).mul_(exact.exp()).sum(dim=1)
