"""Where weights come from: safetensors files, or a random generator."""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from farspan.checkpoint.files import check_not_pointer, is_present, read_json
from farspan.common.errors import StartupError, one_line
from farspan.kernels.formats.matrix import ALIGNMENT, MXFP8, WeightFormat
from farspan.kernels.self_check.random_weights import random_matrix
from farspan.kernels.specs import cdiv
from farspan.model_worker.layers.base import UNQUANTIZED, Formats, Role, TensorTable
from farspan.model_worker.loading.quantization.head_blocks import regridded_scales
from farspan.model_worker.loading.quantization.schemes import QuantizationConfig
from farspan.model_worker.loading.quantization.stored import Header, Part, StoredMatrix
from farspan.model_worker.loading.tensor_table import check_tensors
from farspan.model_worker.loading.views import views_of
from farspan.model_worker.models.decoder import CausalLM

_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_MAX_MAPPED_BYTES = 64 << 20  # pages of a file stay resident until it is closed


class TensorSource(Protocol):
    @property
    def quantized(self) -> Mapping[str, StoredMatrix]:
        """The matrices that are stored quantized, by the model's names for them. `read` takes their parts' names."""

    def read(self, name: str) -> Tensor:
        """A whole tensor. It may be a view of a file: copy what is needed and let it go."""


class WeightSource(TensorSource, Protocol):
    @property
    def formats(self) -> Formats:
        """Of the quantized matrices."""

    @property
    def has_others(self) -> bool:
        """Whether the tensors that were asked for beside the decoder's are there."""


class SafetensorsWeights:
    """A checkpoint folder. Every file's header is checked against the model before any weight is read.

    `others` are wanted beside the decoder's tensors. A checkpoint may have all of them or none.
    """

    def __init__(
        self, folder: Path, model: CausalLM, quantization: QuantizationConfig | None, others: TensorTable
    ) -> None:
        self._paths: dict[str, Path] = {}
        headers: dict[str, Header] = {}
        for path in shard_paths(folder):
            file = open_weights(path)
            for name in file.offset_keys():
                if name in self._paths:
                    raise StartupError(f"tensor {name!r} is in both {self._paths[name].name} and {path.name}")
                header = file.get_slice(name)
                self._paths[name], headers[name] = path, Header(header.get_dtype(), tuple(header.get_shape()))
        self._views = views_of(model, others, headers, quantization)
        self._views |= dict(regridded_scales(model, self._views, quantization))
        headers = {name: view.header for name, view in self._views.items()}
        self.has_others = not others.keys().isdisjoint(headers)
        self.quantized = check_tensors(model, headers, quantization, others if self.has_others else None)
        self.formats = {name: matrix.format for name, matrix in self.quantized.items()}
        self._file: Any = None
        self._file_path: Path | None = None
        self._mapped_bytes = 0

    def read(self, name: str) -> Tensor:
        tensor = self._views[name].read(self._read_stored)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _read_stored(self, name: str) -> Tensor:
        path = self._paths[name]
        if path != self._file_path or self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._file, self._file_path, self._mapped_bytes = open_weights(path), path, 0
        tensor: Tensor = self._file.get_tensor(name)
        return tensor


class RandomWeights:
    """Weights that keep activations near unit size. A tensor depends only on its name and the kind of device."""

    has_others = True

    def __init__(self, table: TensorTable, device: torch.device, formats: Formats = UNQUANTIZED) -> None:
        self._table, self._device, self.formats = table, device, formats
        # MXFP8 matrices are random floats, which the reader quantizes.
        self.quantized = {name: _made_up(name, form) for name, form in formats.items() if form != MXFP8}
        self._parts: dict[str, Tensor] = {}  # of the last matrix

    def read(self, name: str) -> Tensor:
        if name not in self._table:
            self._parts = self._parts if name in self._parts else self._matrix_parts(name.rpartition(":")[0])
            return self._parts.pop(name)
        entry = self._table[name]
        mean, deviation = {
            Role.NORM: (1 - entry.offset, 0.1),
            Role.BIAS: (0.0, 0.01),
            Role.EMBEDDING: (0.0, 1 / entry.scale),
        }.get(entry.role, (0.0, (entry.shape[-1] if entry.pack else entry.size // entry.shape[0]) ** -0.5))
        values = torch.empty(entry.shape, device=self._device).normal_(mean, deviation, generator=self._generator(name))
        return values if entry.role in (Role.ROUTER, Role.BIAS, Role.NORM) else values.bfloat16()

    def _matrix_parts(self, name: str) -> dict[str, Tensor]:
        (*rows, inputs), form = self._table[name].shape, self.formats[name]
        unit = form.group or ALIGNMENT
        matrix = random_matrix(form, math.prod(rows), cdiv(inputs, unit) * unit, self._generator(name))
        parts = (part.unflatten(0, rows) for part in matrix.parts if part is not None)
        return dict(zip(self.quantized[name].names, parts, strict=True))

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))


def _made_up(name: str, form: WeightFormat) -> StoredMatrix:
    present = {"scales": form.group, "zeros": form.has_zeros, "row_scales": form.has_row_scales}
    scales, zeros, row_scales = (
        Part(f"{name}:{it}", lambda part: part) if has else None for it, has in present.items()
    )
    return StoredMatrix(form, Part(f"{name}:codes"), scales, zeros, row_scales)


def has_weights(folder: Path) -> bool:
    """False for a download that is not complete."""
    is_listed = is_present(folder / _INDEX_FILE) or is_present(folder / _SINGLE_FILE)
    return is_listed and all(map(is_present, shard_paths(folder)))


def shard_paths(folder: Path) -> list[Path]:
    if is_present(folder / _INDEX_FILE):
        files = read_json(folder / _INDEX_FILE).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise StartupError(f"{folder / _INDEX_FILE} has no weight_map from tensor names to file names")
        for name in files.values():
            if Path(name).name != name:
                raise StartupError(f"{folder / _INDEX_FILE} names a file outside its folder: {name!r}")
        return [folder / name for name in sorted(set(files.values()))]
    if is_present(folder / _SINGLE_FILE):
        return [folder / _SINGLE_FILE]
    raise StartupError(
        f"{folder} has neither {_SINGLE_FILE} nor {_INDEX_FILE}; --load-format dummy runs with random weights"
    )


def open_weights(path: Path) -> Any:
    if not (is_present(path) and path.is_file()):
        raise StartupError(f"weight file {path} is missing")
    try:
        with path.open("rb") as file:
            check_not_pointer(file.read(64))
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"weight file {path} is damaged, cut off or unreadable: {one_line(error)}") from error
