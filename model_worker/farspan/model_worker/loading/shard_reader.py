"""Reads a rank's slice of each tensor, in the format in which it will be kept, and hashes what it reads."""

import math
from collections.abc import Callable, Set
from typing import Self

import torch
import xxhash
from torch import Tensor

from farspan.kernels.formats.matrix import MXFP8, QuantizedMatrix, Weight
from farspan.kernels.interface import Ops
from farspan.model_worker.layers.base import TensorEntry, TensorTable
from farspan.model_worker.loading.read_ahead import ReadAhead, to_device
from farspan.model_worker.loading.sources import TensorSource
from farspan.model_worker.loading.tensor_table import scale_name

_RANDOM_VALUES_HASHED = 1 << 16  # of a tensor on a GPU; enough to show that two generators agree


class ShardReader:
    """Reads the tensors of `table` to the device, ahead of their use. Leaving its context ends its threads.

    Each comes from `source` as a view of its file, so other ranks' slices are not touched.
    """

    def __init__(
        self,
        source: TensorSource,
        table: TensorTable,
        ops: Ops,
        mxfp8: Set[str] = frozenset(),
        advance: Callable[[int], None] = lambda amount: None,
    ) -> None:
        self._source, self._table, self._mxfp8, self._ops, self._advance = source, table, mxfp8, ops, advance
        self._digests: dict[str, bytes] = {}
        sizes = {name: 2 * math.prod(entry.own_shape) for name, entry in table.items()}
        self._ahead = ReadAhead(sizes, self._prepare)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._ahead.close()
        del self._ahead  # it refers to this reader, and the cycle would keep a file mapped

    def read(self, name: str) -> Weight:
        """A stack of matrices that is kept as MXFP8 comes as one matrix, of all their rows."""
        (values, *scales), keep_mxfp8 = self._ahead.take(name), name in self._mxfp8
        self._advance(self._table[name].size)
        if scales:
            matrix = QuantizedMatrix(
                MXFP8, values.view(torch.uint8).flatten(0, -2), scales[0].view(torch.uint8).flatten(0, -2)
            )
            return matrix if keep_mxfp8 else matrix.dequantize().view(values.shape)
        return self._ops.quantize(values.flatten(0, -2), MXFP8) if keep_mxfp8 else values

    def read_tensor(self, name: str) -> Tensor:
        """For a part of the model that is never kept as MXFP8."""
        tensor = self.read(name)
        assert isinstance(tensor, Tensor)
        return tensor

    def fingerprint(self) -> str:
        """A digest of every byte read so far, whatever the order and the files that they were in."""
        return xxhash.xxh3_128_hexdigest(b"".join(self._digests[name] for name in sorted(self._digests)))

    def _prepare(self, name: str) -> Callable[[], list[Tensor]]:
        """The read of this rank's part of a tensor, and of its scales if it has any."""
        names = [name, scale_name(name)] if name in (self._source.scaled or ()) else [name]
        wholes, entry = {it: self._source.read(it) for it in names}, self._table[name]
        return lambda: [self._fetch(it, _own_part(whole, entry).contiguous()) for it, whole in wholes.items()]

    def _fetch(self, name: str, tensor: Tensor) -> Tensor:
        digest = xxhash.xxh3_128(f"{name} {tensor.dtype}".encode())
        if tensor.is_cpu:
            tensor = to_device(tensor, self._ops.platform, digest.update)
        else:
            digest.update(tensor.view(-1)[:_RANDOM_VALUES_HASHED].cpu().view(torch.uint8).numpy().data)
        self._digests[name] = digest.digest()
        return tensor


def read_whole(source: TensorSource, name: str) -> Tensor:
    """A matrix of the whole model in floats, whatever the layout and the format: for a draft that borrows one."""
    values = source.read(name)
    if source.scaled and name in source.scaled:
        return QuantizedMatrix(
            MXFP8, values.view(torch.uint8), source.read(scale_name(name)).view(torch.uint8)
        ).dequantize()
    return values


def _own_part(tensor: Tensor, entry: TensorEntry) -> Tensor:
    """`tensor` has the entry's shape or, if it holds scales, a shorter last axis."""
    if (cut := entry.slice) is None:
        return tensor
    axis, unit = cut.axis, entry.shape[cut.axis] // tensor.shape[cut.axis]
    grouped, start, count = tensor.unflatten(axis, (cut.groups, -1)), cut.own.start // unit, len(cut.own) // unit
    part = grouped[(slice(None),) * (axis + 1) + (slice(start, start + count),)]
    if part.shape[axis + 1] < count:
        padded = part.new_zeros(*part.shape[: axis + 1], count, *part.shape[axis + 2 :])
        padded.narrow(axis + 1, 0, part.shape[axis + 1]).copy_(part)
        part = padded
    joined: Tensor = part.flatten(axis, axis + 1)
    return joined
