"""A rank's caches as parts that can be moved a head at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from farspan.kernels.recurrent import StateCache
from farspan.kernels.specs import LayerCache
from farspan.model_worker.layers.attention import Attention
from farspan.model_worker.layers.base import Layer
from farspan.model_worker.layers.cached import Cache, CachedLayer
from farspan.model_worker.layers.context_parallel import SplitCache
from farspan.model_worker.layers.delta_net import DeltaRule
from farspan.model_worker.layers.sharding import ALL_BLOCKS, BlockSplit
from farspan.model_worker.transfer.layout import Part


def parts_of(name: str, owner: Layer, cache: Cache) -> list[tuple[Part, Tensor]]:
    """The parts of the one cached layer in `owner`, each with a view of its memory: [pages, heads, ...] int64."""
    layer, parts = next(_cached_layers(owner)), []
    for key, pages, first_head, split in _tensors(layer, cache):
        if pages.numel():
            form, head = f"{pages.dtype} {list(pages.shape[2:])}", pages[0, 0]
            part = Part(f"{name} {key}", form, head.nbytes, first_head, pages.shape[1], split.stride, split.offset)
            parts.append((part, (pages.flatten(2) if head.is_contiguous() else pages).view(torch.int64)))
    return parts


def _cached_layers(layer: Layer) -> Iterator[CachedLayer]:
    if isinstance(layer, CachedLayer):
        yield layer
    for child in layer.children():
        yield from _cached_layers(child)


def _tensors(layer: CachedLayer, cache: Cache) -> Iterator[tuple[str, Tensor, int, BlockSplit]]:
    if isinstance(layer, DeltaRule) and isinstance(cache, StateCache):
        keys, values = layer.key_heads.own, layer.value_heads.own
        yield "states", cache.states, values.start, ALL_BLOCKS
        inputs = cache.conv.split_with_sizes(layer.spec.projection_widths[:3], dim=2)
        for key, channels, heads in zip("qkv", inputs, (keys, keys, values), strict=True):
            yield f"{key} inputs", channels.unflatten(2, (len(heads), -1)).transpose(1, 2), heads.start, ALL_BLOCKS
        return
    assert isinstance(layer, Attention) and isinstance(cache, LayerCache)
    first_head = layer.projections["k"].own.start // layer.spec.head_dim
    blocks, index_blocks = (cache.blocks, cache.index_blocks) if isinstance(cache, SplitCache) else [ALL_BLOCKS] * 2
    yield "keys", cache.keys, first_head, blocks
    yield "values", cache.values, first_head, blocks
    if cache.index_keys is not None:
        yield "index keys", cache.index_keys, 0, index_blocks
