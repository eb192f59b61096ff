"""Reads a rank's slice of each tensor, in the format in which it will be kept, and hashes what it reads."""

from collections.abc import Callable

import torch
import xxhash
from torch import Tensor

from farspan.kernels.formats import mxfp8
from farspan.kernels.formats.mxfp8 import Mxfp8Matrix, Weight
from farspan.kernels.interface import Ops
from farspan.model_worker.loading.sources import WeightSource
from farspan.model_worker.loading.tensor_table import scale_name
from farspan.model_worker.startup.checkpoint import Share

_RANDOM_VALUES_HASHED = 1 << 16  # of a tensor on a GPU; enough to show that two generators agree


class ShareReader:
    """A tensor comes as a view of its file, so the pages of other ranks' slices are never asked for."""

    def __init__(self, source: WeightSource, share: Share, ops: Ops, advance: Callable[[int], None]) -> None:
        self._source = source
        self._share = share
        self._ops = ops
        self._advance = advance
        self._digests: dict[str, bytes] = {}

    def read(self, name: str) -> Weight:
        """A stack of matrices that is kept as MXFP8 comes as one matrix, of all their rows."""
        values, keep_mxfp8 = self._slice(name, name), name in self._share.mxfp8
        self._advance(self._share.table[name].size)
        if self._source.scaled and name in self._source.scaled:
            scales = self._slice(name, scale_name(name))
            matrix = Mxfp8Matrix(values.flatten(0, -2), scales.view(torch.uint8).flatten(0, -2))
            return matrix if keep_mxfp8 else mxfp8.dequantize(matrix).view(values.shape)
        return self._ops.quantize(values.flatten(0, -2)) if keep_mxfp8 else values

    def read_tensor(self, name: str) -> Tensor:
        """For a part of the model that is never kept as MXFP8."""
        tensor = self.read(name)
        assert isinstance(tensor, Tensor)
        return tensor

    def fingerprint(self) -> str:
        """A digest of every byte read so far, whatever the order and the files that they were in."""
        return xxhash.xxh3_128_hexdigest(b"".join(self._digests[name] for name in sorted(self._digests)))

    def _slice(self, name: str, stored_name: str) -> Tensor:
        """Cut `stored_name`, which is tensor `name` or its scales, along each axis on which the share is narrower."""
        names, rank, size = self._share.spec.names, self._share.rank, self._share.layout.size
        tensor = self._source.read(stored_name)
        whole, own = self._share.whole_table[name], self._share.table[name]
        if name in (names.embedding, names.head):
            tensor = _rows(tensor, rank * own.shape[0], own.shape[0])
        else:
            for axis, (length, own_length) in enumerate(zip(whole.shape, own.shape, strict=True)):
                if (pieces := length // own_length) > 1:  # fewer than the ranks, where they share a KV head
                    groups = 2 if whole.gate_then_up and axis == 1 else 1
                    tensor = tensor.unflatten(axis, (groups, pieces, -1)).select(axis + 1, rank * pieces // size)
                    tensor = tensor.flatten(axis, axis + 1)
        tensor = tensor.contiguous()
        hashed = tensor.view(-1) if tensor.is_cpu else tensor.view(-1)[:_RANDOM_VALUES_HASHED].cpu()
        digest = xxhash.xxh3_128(f"{stored_name} {tensor.dtype}".encode())
        digest.update(hashed.view(torch.uint8).numpy().data)
        self._digests[stored_name] = digest.digest()
        return tensor


def read_whole(source: WeightSource, name: str) -> Tensor:
    """A matrix of the whole model in floats, whatever the layout and the format: for a draft that borrows one."""
    values = source.read(name)
    if source.scaled and name in source.scaled:
        return mxfp8.dequantize(Mxfp8Matrix(values, source.read(scale_name(name)).view(torch.uint8)))
    return values


def _rows(matrix: Tensor, start: int, count: int) -> Tensor:
    """Rows past the end are zeros."""
    rows = matrix[start : start + count]
    if len(rows) == count:
        return rows
    padded = matrix.new_zeros(count, matrix.shape[1])
    padded[: len(rows)] = rows
    return padded
