"""Reads a rank's slice of each tensor, in the format in which it will be kept, and hashes what it reads."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
import xxhash
from torch import Tensor

from farspan.kernels.formats.matrix import Weight
from farspan.kernels.interface import Ops
from farspan.model_worker.layers.base import UNQUANTIZED, Formats, TensorTable
from farspan.model_worker.loading.read_ahead import ReadAhead, to_device
from farspan.model_worker.loading.slices import own_matrix, own_part
from farspan.model_worker.loading.sources import TensorSource

_SAMPLED_ROWS = 4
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
        formats: Formats = UNQUANTIZED,
        advance: Callable[[int], None] = lambda amount: None,
    ) -> None:
        self._source, self._table, self._formats, self._ops, self._advance = source, table, formats, ops, advance
        self._digests: dict[str, bytes] = {}
        self.samples: dict[str, str] = {}  # for each stored tensor, a digest that every rank would agree on
        sizes = {name: 2 * math.prod(entry.own_shape) for name, entry in table.items()}
        self._ahead = ReadAhead(sizes, self._prepare)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._ahead.close()
        del self._ahead  # it refers to this reader, and the cycle would keep a file mapped

    def read(self, name: str) -> Weight:
        """A stack of matrices that is kept quantized comes as one matrix, of all their rows."""
        weight, form = self._ahead.take(name), self._formats.get(name)
        self._advance(self._table[name].size)
        if not isinstance(weight, Tensor):
            return weight.map(lambda part: part.flatten(0, -2))
        return self._ops.quantize(weight.flatten(0, -2), form) if form else weight

    def read_tensor(self, name: str) -> Tensor:
        """For a part of the model that is never kept quantized."""
        tensor = self.read(name)
        assert isinstance(tensor, Tensor)
        return tensor

    def fingerprint(self) -> str:
        """A digest of every byte read so far, whatever the order and the files that they were in."""
        return xxhash.xxh3_128_hexdigest(b"".join(self._digests[name] for name in sorted(self._digests)))

    def _prepare(self, name: str) -> Callable[[], Weight]:
        entry, stored = self._table[name], self._source.quantized.get(name)
        wholes = {it: self._source.read(it) for it in (stored.names if stored else [name])}
        self.samples |= {it: _sample(whole) for it, whole in wholes.items()}

        def fetch(name: str, part: Tensor) -> Tensor:
            return self._fetch(name, wholes[name].dtype, part)

        if stored is None:
            return lambda: fetch(name, own_part(wholes[name], entry.slice).contiguous())
        return lambda: own_matrix(stored, wholes, entry, self._formats.get(name), fetch)

    def _fetch(self, name: str, stored_dtype: torch.dtype, tensor: Tensor) -> Tensor:
        digest = xxhash.xxh3_128(f"{name} {stored_dtype}".encode())
        if tensor.is_cpu:
            tensor = to_device(tensor, self._ops.platform, digest.update)
        else:
            digest.update(tensor.view(-1)[:_RANDOM_VALUES_HASHED].cpu().view(torch.uint8).numpy().data)
        self._digests[name] = digest.digest()
        return tensor


def _sample(whole: Tensor) -> str:
    """A digest of a tensor's type, its shape, and a few evenly spaced rows from the first to the last."""
    digest = xxhash.xxh3_64(f"{whole.dtype} {list(whole.shape)}".encode())
    for step in range(_SAMPLED_ROWS if whole.dim() > 1 else 1) if whole.numel() else ():
        row = whole[tuple((size - 1) * step // (_SAMPLED_ROWS - 1) for size in whole.shape[:-1])]
        digest.update(row[..., None].view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()


def read_whole(source: TensorSource, table: TensorTable, name: str) -> Tensor:
    """A tensor of the whole model in floats, whatever the layout and the format: for a draft that borrows one."""
    if (stored := source.quantized.get(name)) is None:
        return source.read(name)
    tensors, entry = {it: source.read(it) for it in stored.names}, replace(table[name], slice=None)
    values = own_matrix(stored, tensors, entry, None, lambda name, part: part)
    assert isinstance(values, Tensor)
    return values
