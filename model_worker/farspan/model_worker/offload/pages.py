"""Pages as opaque bytes, and the host memory that they are copied to."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from farspan.kernels.platforms import Platform
from farspan.kernels.recurrent import StateCache
from farspan.kv_store.tiers.block_file import BlockFormat
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.sharding import BlockSplit
from farspan.model_worker.offload.split_pages import held_bytes, split_tensors

_SLAB_BYTES = 1 << 30  # torch rounds a pinned allocation up to a power of two


def rows_of(pages: Tensor) -> Tensor:
    """[pages, bytes], sharing their memory."""
    return pages.flatten(1).view(torch.uint8)


def sections_of(caches: Sequence[Cache]) -> list[list[Tensor]]:
    """The tensors of each section of a block: all that every step reads, then each sparse layer's keys and values."""
    if split := split_tensors(caches):
        return [[tensor for tensor, _ in split]]
    always: list[Tensor] = []
    sections = [always]
    for cache in caches:
        if isinstance(cache, StateCache):
            always += cache.states, cache.conv
        elif cache.index_keys is None:
            always += cache.keys, cache.values
        else:
            always.append(cache.index_keys)
            sections.append([cache.keys, cache.values])
    return sections


def block_format(
    identity: list[object], sections: list[list[Tensor]], splits: Sequence[BlockSplit] = ()
) -> BlockFormat:
    """The format of a rank's files. `identity` is all that decides their bytes, beside the types and shapes."""
    shapes = [[(str(tensor.dtype), tensor.shape[1:]) for tensor in section] for section in sections]
    sizes = [sum(tensor[0].nbytes for tensor in section) for section in sections]
    return BlockFormat(json.dumps([*identity, shapes]), sizes, held_bytes(sections[0], splits) if splits else ())


def host_buffers(count: int, size: int, platform: Platform) -> list[Tensor]:
    per_slab = max(1, _SLAB_BYTES // size)
    slabs = (platform.staging_buffer((min(per_slab, count - first), size)) for first in range(0, count, per_slab))
    return [buffer for slab in slabs for buffer in slab]


def copy_out(rows: Sequence[Tensor], buffer: Tensor) -> None:
    """Queue a copy of rows on the device, end to end, into a host buffer. It crosses the bus in one piece."""
    if rows[0].is_cpu:
        torch.cat(list(rows), out=buffer)
    else:
        buffer.copy_(torch.cat(list(rows)), non_blocking=True)


def copy_in(buffer: Tensor, rows: Sequence[Tensor]) -> None:
    """The reverse of `copy_out`."""
    on_device = buffer.to(rows[0].device, non_blocking=True)
    torch.split_with_sizes_copy(on_device, [len(row) for row in rows], out=list(rows))
