"""A quantized matrix as a checkpoint stores it, and the headers from which that is recognized."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from farspan.common.errors import StartupError
from farspan.kernels.formats.matrix import WeightFormat
from farspan.model_worker.loading.quantization.schemes import QuantizationConfig

Shape = tuple[int, ...]
FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True, slots=True)
class Header:
    dtype: str  # as safetensors names it
    shape: Shape
    block: tuple[int, int] | None = None  # of a grid of scales, if that is known not to be the config's

    def __str__(self) -> str:
        return f"{self.dtype} of shape {list(self.shape)}"


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


@dataclass(frozen=True, slots=True)
class Part:
    """A stored tensor. `view` arranges it as [..., outputs, inputs or groups], and copies it only if it is small."""

    name: str
    view: Callable[[Tensor], Tensor] = as_bytes


@dataclass(frozen=True, slots=True)
class Check:
    """A stored tensor that is not kept, but that would change the matrix's meaning if it did not pass."""

    name: str
    passes: Callable[[Tensor], bool]
    fault: str  # continues "tensor NAME"


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """The tensors that become the parts of a `QuantizedMatrix`. A row's last group may be short."""

    format: WeightFormat
    codes: Part
    scales: Part | None = None
    zeros: Part | None = None
    row_scales: Part | None = None
    checks: tuple[Check, ...] = ()
    word: tuple[int, int] | None = None  # the outputs and inputs in an element of `codes`, unless that is a byte
    unpack: Callable[[Tensor], Tensor] = as_bytes  # from a contiguous slice of `codes` to a `QuantizedMatrix`'s

    @property
    def names(self) -> list[str]:
        return [it.name for it in (self.codes, self.scales, self.zeros, self.row_scales, *self.checks) if it]


@dataclass(frozen=True, slots=True)
class Module:
    """A matrix that the model needs, among a checkpoint's headers. Its tensors are named by their suffixes."""

    name: str
    shape: Shape  # [..., outputs, inputs]
    headers: Mapping[str, Header]
    config: QuantizationConfig

    def tensor(self, suffix: str) -> str:
        return self.name + suffix if suffix.startswith("_") else f"{self.name}.{suffix}"

    def header(self, suffix: str) -> Header | None:
        return self.headers.get(self.tensor(suffix))

    def dtype(self, suffix: str) -> str | None:
        return header.dtype if (header := self.header(suffix)) else None

    def first(self, *suffixes: str) -> str:
        """The first that the checkpoint has, or else the first."""
        return next(filter(self.header, suffixes), suffixes[0])

    def expect(self, suffix: str, dtypes: Collection[str], *shapes: Shape) -> str:
        """The name of a tensor that must be there, with one of these types and shapes."""
        header = self.header(suffix)
        if header is None or header.dtype not in dtypes or header.shape not in shapes:
            listed = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            self.refuse(suffix, f"{' or '.join(dtypes)} of shape {listed}")
        return self.tensor(suffix)

    def refuse(self, suffix: str, expected: str) -> NoReturn:
        if (header := self.header(suffix)) is None:
            raise StartupError(f"the checkpoint lacks tensor {self.tensor(suffix)}, which its quantized module needs")
        raise StartupError(f"tensor {self.tensor(suffix)} is {header}; its module and the config imply {expected}")

    def optional(
        self, suffix: str, dtypes: Collection[str], shape: Shape, passes: Callable[[Tensor], bool], fault: str
    ) -> tuple[Check, ...]:
        return (Check(self.expect(suffix, dtypes, shape), passes, fault),) if self.header(suffix) else ()
