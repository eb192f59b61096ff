"""Quantized matrices: a small code for each weight, and scales that groups of weights share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from farspan.kernels.specs import FP8

Code = Literal["e4m3", "e2m1", "int8", "int4"]
Scale = Literal["e8m0", "e4m3", "float16", "bfloat16", "float32"]

ALIGNMENT = 32
"""The inputs of a matrix that a back end packs are a multiple of this, and of its group."""

NAN_SCALE = 255  # in E8M0
SCALE_DTYPES: dict[Scale, torch.dtype] = {
    "e8m0": torch.uint8,
    "e4m3": torch.uint8,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
}
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bit 3 is the sign


@dataclass(frozen=True, slots=True, order=True)
class WeightFormat:
    """How a matrix's numbers are stored. A weight is (code - zero) * its group's scale * its row's scale.

    Integer codes are unsigned, and their zero is the middle of their range unless `has_zeros`. Others have no zero.
    """

    code: Code
    group: int = 0  # the consecutive inputs of a row that share a scale: 16, a multiple of 32, or 0 for no such scales
    scale: Scale = "float32"
    has_zeros: bool = False  # one for each group; only with integer codes
    has_row_scales: bool = False  # a tensor's own scale is repeated for its rows, so fused matrices keep theirs
    rounds_activations: bool = False  # a back end may round the other operand to int8, unless its dtype is float32

    @property
    def bits(self) -> int:
        return 4 if self.code in ("e2m1", "int4") else 8

    @property
    def is_integer(self) -> bool:
        return self.code in ("int8", "int4")

    def __str__(self) -> str:
        groups = f" with {self.scale} scales{' and zeros' * self.has_zeros} for {self.group}" if self.group else ""
        return _NAMES.get(replace(self, rounds_activations=False), f"{self.code}{groups or ' by row'}")

    def row_bytes(self, inputs: int) -> int:
        """With no padding."""
        each_group = SCALE_DTYPES[self.scale].itemsize + self.has_zeros
        return inputs * self.bits // 8 + self.num_groups(inputs) * each_group + 4 * self.has_row_scales

    def num_groups(self, inputs: int) -> int:
        return inputs // self.group if self.group else 0


MXFP8 = WeightFormat("e4m3", 32, "e8m0")
MXFP4 = WeightFormat("e2m1", 32, "e8m0")
NVFP4 = WeightFormat("e2m1", 16, "e4m3", has_row_scales=True)
_NAMES = {MXFP8: "MXFP8", MXFP4: "MXFP4", NVFP4: "NVFP4"}


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """An [outputs, inputs] matrix, or a stack of them. Its tensors may have any strides and be on any device."""

    format: WeightFormat
    codes: Tensor  # uint8 [..., outputs, inputs * bits / 8]; of two codes in a byte, the first is in the low half
    scales: Tensor | None = None  # [..., outputs, inputs / group], of `SCALE_DTYPES`
    zeros: Tensor | None = None  # uint8, as `scales`
    row_scales: Tensor | None = None  # float32 [..., outputs, 1]

    def __post_init__(self) -> None:
        expected = part_types(self.format, self.shape)
        found = [None if part is None else (tuple(part.shape), part.dtype) for part in self.parts]
        if found != expected:
            raise ValueError(f"{self.format} of shape {tuple(self.shape)} needs the parts {expected}, not {found}")

    @classmethod
    def empty(cls, form: WeightFormat, shape: Sequence[int], device: torch.device | None = None) -> "QuantizedMatrix":
        codes, *rest = (it and torch.empty(it[0], dtype=it[1], device=device) for it in part_types(form, shape))
        assert codes is not None
        return cls(form, codes, *rest)

    @classmethod
    def zero(cls, form: WeightFormat, shape: Sequence[int], device: torch.device | None = None) -> "QuantizedMatrix":
        matrix = cls.empty(form, shape, device).map(Tensor.zero_)
        if form.is_integer and not form.has_zeros:
            matrix.codes.fill_(0x88 if form.bits == 4 else 0x80)
        return matrix

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.format.bits))

    @property
    def parts(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.codes, self.scales, self.zeros, self.row_scales

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts if part is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        """`change` must leave the last axis alone."""
        rest = (None if part is None else change(part) for part in self.parts[1:])
        return QuantizedMatrix(self.format, change(self.codes), *rest)

    def __getitem__(self, index: Tensor | int | slice | tuple[int, slice]) -> "QuantizedMatrix":
        return self.map(lambda part: part[index])

    def copy_(self, source: "QuantizedMatrix") -> None:
        for own, part in zip(self.parts, source.parts, strict=True):
            if own is not None and part is not None:
                own.copy_(part)

    def narrow(self, dim: int, start: int, length: int) -> "QuantizedMatrix":
        """A view of part of an axis. Inputs are cut only between groups: see `regroup`."""
        if dim % self.codes.ndim != self.codes.ndim - 1:
            return self.map(lambda part: part.narrow(dim, start, length))
        form, in_byte = self.format, 8 // self.format.bits
        if start % (unit := form.group or in_byte) or length % unit:
            raise ValueError(f"{form} inputs can be cut only at multiples of {unit}, not {start} to {start + length}")
        scales, zeros = (None if it is None else it.narrow(-1, start // unit, length // unit) for it in self.parts[1:3])
        return replace(
            self, codes=self.codes.narrow(-1, start // in_byte, length // in_byte), scales=scales, zeros=zeros
        )

    def regroup(self, group: int) -> "QuantizedMatrix":
        """The same values in smaller groups, whose size divides the present one."""
        if (repeats := self.format.group // group) <= 1:
            return self
        scales, zeros = (None if it is None else it.repeat_interleave(repeats, -1) for it in self.parts[1:3])
        return replace(self, format=replace(self.format, group=group), scales=scales, zeros=zeros)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float64 if that is `dtype`, and otherwise in float32."""
        form, wide = self.format, torch.float64 if dtype == torch.float64 else torch.float32
        values = _code_values(form, self.codes, wide).unflatten(-1, (-1, form.group or self.shape[-1]))
        if form.is_integer:
            values -= 1 << form.bits - 1 if self.zeros is None else self.zeros.unsqueeze(-1)
        if self.scales is not None:
            values *= scale_values(form.scale, self.scales, wide).unsqueeze(-1)
        rows: Tensor = values.flatten(-2)
        return (rows if self.row_scales is None else rows * self.row_scales).to(dtype)


Weight = Tensor | QuantizedMatrix


def format_of(weight: Weight) -> WeightFormat | None:
    return None if isinstance(weight, Tensor) else weight.format


def part_types(form: WeightFormat, shape: Sequence[int]) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """The shape and type of each of a matrix's `parts`."""
    *rows, inputs = shape
    if not rows or inputs % (unit := form.group or 8 // form.bits):
        raise ValueError(f"{form} needs a matrix whose inputs are a multiple of {form.group or 2}, not {tuple(shape)}")
    groups = (*rows, inputs // unit)
    return [
        ((*rows, inputs * form.bits // 8), torch.uint8),
        (groups, SCALE_DTYPES[form.scale]) if form.group else None,
        (groups, torch.uint8) if form.has_zeros else None,
        ((*rows, 1), torch.float32) if form.has_row_scales else None,
    ]


def concatenate(matrices: Sequence[QuantizedMatrix], dim: int = 0) -> QuantizedMatrix:
    """Join matrices of one format. Joined along their inputs, they take the first one's row scales."""
    first = matrices[0]
    if any(matrix.format != first.format for matrix in matrices):
        raise ValueError("matrices of different formats cannot be joined")
    columns = zip(*(matrix.parts for matrix in matrices), strict=True)
    codes, scales, zeros, row_scales = (None if parts[0] is None else torch.cat(parts, dim) for parts in columns)
    assert codes is not None
    along_inputs = dim % codes.ndim == codes.ndim - 1
    return QuantizedMatrix(first.format, codes, scales, zeros, first.row_scales if along_inputs else row_scales)


def scale_values(kind: Scale, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if kind == "e8m0":
        powers = ((scales.long() + (1023 - 127)) << 52).view(torch.float64).to(dtype)
        return powers.masked_fill_(scales == NAN_SCALE, torch.nan)
    return (scales.view(FP8) if kind == "e4m3" else scales).to(dtype)


def _code_values(form: WeightFormat, codes: Tensor, dtype: torch.dtype) -> Tensor:
    if form.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    if form.code == "e2m1":
        return torch.tensor([*E2M1_VALUES, *(-it for it in E2M1_VALUES)], dtype=dtype, device=codes.device)[codes.int()]
    return (codes.view(FP8) if form.code == "e4m3" else codes).to(dtype)
