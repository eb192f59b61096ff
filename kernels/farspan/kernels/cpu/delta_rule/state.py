"""The CPU's state pages. A head's state is stored as tiles of columns, each [key channel, column]."""

import torch

from farspan.kernels import recurrent
from farspan.kernels.cpu.attention.cache import HEAD_MULTIPLE, allocate_pages
from farspan.kernels.recurrent import DeltaRuleSpec, StateCache
from farspan.kernels.specs import UnsupportedError


def new_state_cache(spec: DeltaRuleSpec, num_pages: int, max_drafts: int) -> StateCache:
    for name, size in {"key_dim": spec.key_dim, "value_dim": spec.value_dim}.items():
        if size <= 0 or size % HEAD_MULTIPLE:
            raise UnsupportedError(
                f"linear attention's {name} {size} cannot run on the CPU: it must be a multiple of {HEAD_MULTIPLE}"
            )
    if not 0 < spec.num_key_heads <= spec.num_value_heads or spec.num_value_heads % spec.num_key_heads:
        raise UnsupportedError(
            f"num_value_heads {spec.num_value_heads} must be a multiple of num_key_heads {spec.num_key_heads}"
        )
    if spec.conv_width < 1:
        raise UnsupportedError(f"conv_width must be at least 1, got {spec.conv_width}")
    plan = recurrent.new_state_cache(spec, num_pages, max_drafts, torch.float32, torch.device("meta"))
    return StateCache(*(allocate_pages(it.shape, it.dtype) for it in (plan.states, plan.conv, plan.drafts)))
