"""Per-head RMSNorm, RoPE and the KV cache write in plain torch. Pages are [page, head, token, channel]."""

import torch
from torch import Tensor

from farspan.kernels.formats.quantize import to_fp8
from farspan.kernels.reference.norm import rms_norm
from farspan.kernels.specs import FP8, PAGE_SIZE, AttentionSpec, HeadNorms, LayerCache, TokenPlacement


def rope_and_cache(
    projected: Tensor, spec: AttentionSpec, norms: HeadNorms | None, placement: TokenPlacement, cache: LayerCache
) -> tuple[Tensor, Tensor | None]:
    cos, sin = placement.cos_sin[:, None].chunk(2, dim=-1)

    def rotate(columns: Tensor, head_dim: int, norm_weight: Tensor | None) -> Tensor:
        heads = columns.double().unflatten(1, (-1, head_dim))
        if norms is not None and norm_weight is not None:
            heads = rms_norm(heads, norm_weight, norms.eps)
        low, high, rest = heads.tensor_split([spec.rotary_dim // 2, spec.rotary_dim], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    def write(target: Tensor, heads: Tensor, slots: Tensor = placement.slots) -> None:
        cached = slots >= 0
        pages, offsets = slots[cached] // PAGE_SIZE, slots[cached] % PAGE_SIZE
        target[pages, :, offsets] = to_fp8(heads[cached]) if target.dtype == FP8 else heads[cached].to(target.dtype)

    q, k, v, *index = projected.split(list(spec.projection_widths), dim=1)
    write(cache.keys, rotate(k, spec.head_dim, norms.key if norms else None))
    values = (k if spec.values_from_keys else v).unflatten(1, (-1, spec.value_dim))
    write(cache.values, values if norms is None or norms.value is None else rms_norm(values, norms.value, norms.eps))
    queries = rotate(q, spec.head_dim, norms.query if norms else None).float()
    if spec.indexer is None:
        return queries, None
    assert cache.index_keys is not None
    index_keys = rotate(index[1], spec.indexer.head_dim, norms.index_key if norms else None)
    write(cache.index_keys, index_keys, placement.slots_of_index_keys)
    return queries, rotate(index[0], spec.indexer.head_dim, norms.index_query if norms else None).float()
