"""Cuts a rank's slice out of a tensor, or out of the tensors of a quantized matrix."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from farspan.common.errors import StartupError
from farspan.kernels.formats.matrix import ALIGNMENT, NAN_SCALE, QuantizedMatrix, Weight, WeightFormat
from farspan.kernels.specs import cdiv
from farspan.model_worker.layers.base import TensorEntry, TensorSlice
from farspan.model_worker.loading.quantization.stored import Part, StoredMatrix

Fetch = Callable[[str, Tensor], Tensor]
"""Takes the name of a stored tensor and a contiguous slice of it, and returns the slice on the device."""

_VALUES_AT_ONCE = 1 << 22  # bounds the temporaries of dequantizing
_E4M3_NAN = 0x7F  # higher codes are negative


def own_part(tensor: Tensor, cut: TensorSlice | None, unit: int = 1) -> Tensor:
    """A view, unless it needs padding. An element of `tensor` stands for `unit` indices of the slice."""
    if cut is None:
        return tensor
    if cut.also:
        return torch.cat([own_part(tensor, TensorSlice(cut.axis, it), unit) for it in (cut.own, *cut.also)], cut.axis)
    axis, start, count = cut.axis, cut.own.start // unit, len(cut.own) // unit
    part = tensor.unflatten(axis, (cut.groups, -1))[(slice(None),) * (axis + 1) + (slice(start, start + count),)]
    if part.shape[axis + 1] < count:
        padded = part.new_zeros(*part.shape[: axis + 1], count, *part.shape[axis + 2 :])
        padded.narrow(axis + 1, 0, part.shape[axis + 1]).copy_(part)
        part = padded
    joined: Tensor = part.flatten(axis, axis + 1)
    return joined


def own_matrix(
    stored: StoredMatrix, tensors: Mapping[str, Tensor], entry: TensorEntry, kept: WeightFormat | None, fetch: Fetch
) -> Weight:
    """The entry's slice in the `kept` format, which is the stored one or a regrouping of it, or else in float32.

    Padding is all zero bytes. Padded outputs are then zero, and padded inputs are finite and meet zero activations.
    """
    for check in stored.checks:
        if not check.passes(tensors[check.name]):
            raise StartupError(f"tensor {check.name} {check.fault}")
    last, cut, form = len(entry.shape) - 1, entry.slice, stored.format
    rows, inputs = (None, cut.own) if cut and cut.axis == last else (cut, range(entry.shape[last]))
    window = TensorSlice(last, _covering(inputs, ALIGNMENT))
    if kept is None and form.group:
        form = replace(form, group=ALIGNMENT if form.group % ALIGNMENT == 0 else 16)
    form = kept or form

    def read(part: Part | None, by_group: bool = True) -> Tensor | None:
        if part is None:
            return None
        values = own_part(part.view(tensors[part.name]), rows)
        if by_group and form.group == stored.format.group:
            values = own_part(values, window, form.group)
        elif by_group:
            groups = torch.arange(window.own.start, window.own.stop, form.group, device=values.device)
            values = values.index_select(last, (groups // stored.format.group).clamp_(max=values.shape[last] - 1))
        values = values.contiguous()
        if part is not stored.zeros and not _are_usable(values, form):
            raise StartupError(f"tensor {part.name} is damaged: it holds a scale that is not finite, or out of range")
        return fetch(part.name, values)

    scales, zeros, row_scales = read(stored.scales), read(stored.zeros), read(stored.row_scales, by_group=False)
    codes = _own_codes(stored, tensors[stored.codes.name], rows, window, fetch)
    matrix = QuantizedMatrix(form, codes, scales, zeros, row_scales)
    return matrix if kept else _widened(matrix).narrow(last, inputs.start - window.own.start, len(inputs))


def _own_codes(
    stored: StoredMatrix, tensor: Tensor, rows: TensorSlice | None, inputs: TensorSlice, fetch: Fetch
) -> Tensor:
    word_rows, word_inputs = stored.word or (1, 8 // stored.format.bits)
    whole_words = rows and replace(rows, own=_covering(rows.own, word_rows))
    words = own_part(own_part(stored.codes.view(tensor), whole_words, word_rows), inputs, word_inputs)
    codes = stored.unpack(fetch(stored.codes.name, words.contiguous()))
    return codes[rows.own.start % word_rows :][: rows.length] if rows and word_rows > 1 else codes


def _covering(own: range, unit: int) -> range:
    return range(own.start // unit * unit, cdiv(own.stop, unit) * unit)


def _are_usable(scales: Tensor, form: WeightFormat) -> bool:
    if scales.is_floating_point():
        return bool(scales.isfinite().all())
    return int(scales.max()) < (NAN_SCALE if form.scale == "e8m0" else _E4M3_NAN)


def _widened(matrix: QuantizedMatrix) -> Tensor:
    values = torch.empty(matrix.shape, device=matrix.codes.device)
    at_once = max(1, _VALUES_AT_ONCE // values[0].numel())
    for first in range(0, len(values), at_once):
        values[first : first + at_once] = matrix[first : first + at_once].dequantize()
    return values
