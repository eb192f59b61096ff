"""Where weights come from: safetensors files, or a random generator."""

import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from farspan.checkpoint.files import check_not_pointer, is_present, read_json
from farspan.common.errors import StartupError, one_line
from farspan.kernels.formats.matrix import ALIGNMENT as BLOCK
from farspan.model_worker.layers.base import Role, TensorTable
from farspan.model_worker.loading.tensor_table import Shape, check_shapes, scale_name
from farspan.model_worker.models.decoder import CausalLM

_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_CODE_TYPE, _SCALE_TYPES = "F8_E4M3", ("U8", "F8_E8M0")
_MAX_MAPPED_BYTES = 64 << 20  # pages of a file stay resident until it is closed


class TensorSource(Protocol):
    @property
    def scaled(self) -> frozenset[str] | None:
        """The tensors that are MXFP8 codes, with scales under their `scale_name`. None if the config is to say."""

    def read(self, name: str) -> Tensor:
        """A whole tensor. It may be a view of a file: copy what is needed and let it go."""


class WeightSource(TensorSource, Protocol):
    @property
    def has_others(self) -> bool:
        """Whether the tensors that were asked for beside the decoder's are there."""


class SafetensorsWeights:
    """A checkpoint folder. Every file's header is checked against the model before any weight is read.

    `others` are wanted beside the decoder's tensors. A checkpoint may have all of them or none.
    """

    def __init__(self, folder: Path, model: CausalLM, others: TensorTable | None = None) -> None:
        self._paths: dict[str, Path] = {}
        shapes: dict[str, Shape] = {}
        dtypes: dict[str, str] = {}
        for path in shard_paths(folder):
            file = open_weights(path)
            for name in file.offset_keys():
                if name in self._paths:
                    raise StartupError(f"tensor {name!r} is in both {self._paths[name].name} and {path.name}")
                header = file.get_slice(name)
                self._paths[name], shapes[name], dtypes[name] = path, tuple(header.get_shape()), header.get_dtype()
        others = others if others and not others.keys().isdisjoint(shapes) else {}
        self.has_others = bool(others)
        check_shapes(model, shapes, others)
        needed = model.tensors() | others
        self.scaled = frozenset(name for name in needed if _is_scaled(name, shapes, dtypes))
        if self.scaled and not model.spec.stored_as_mxfp8:
            raise StartupError(f"tensor {min(self.scaled)} is MXFP8, but config.json has no quantization_config")
        self._file: Any = None
        self._file_path: Path | None = None
        self._mapped_bytes = 0

    def read(self, name: str) -> Tensor:
        path = self._paths[name]
        if path != self._file_path or self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._file, self._file_path, self._mapped_bytes = open_weights(path), path, 0
        tensor: Tensor = self._file.get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor


class RandomWeights:
    """Weights that keep activations near unit size. A tensor depends only on its name and the kind of device."""

    scaled = None
    has_others = True

    def __init__(self, table: TensorTable, device: torch.device) -> None:
        self._table, self._device = table, device

    def read(self, name: str) -> Tensor:
        entry = self._table[name]
        mean, deviation = {
            Role.NORM: (1 - entry.offset, 0.1),
            Role.BIAS: (0.0, 0.01),
            Role.EMBEDDING: (0.0, 1 / entry.scale),
        }.get(entry.role, (0.0, (entry.shape[-1] if entry.pack else entry.size // entry.shape[0]) ** -0.5))
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(entry.shape, device=self._device).normal_(mean, deviation, generator=generator)
        return values if entry.role in (Role.ROUTER, Role.BIAS, Role.NORM) else values.bfloat16()


def _is_scaled(name: str, shapes: dict[str, Shape], dtypes: dict[str, str]) -> bool:
    """Whether a tensor is MXFP8. Refuses any other quantized type, and scales that are missing or do not fit."""
    scales, shape, dtype = scale_name(name), shapes[name], dtypes[name]
    if dtype in _FLOAT_TYPES:
        if scales in shapes:
            raise StartupError(f"tensor {name} has MXFP8 scales, but is {dtype} and not {_CODE_TYPE}")
        return False
    if dtype != _CODE_TYPE:
        raise StartupError(f"tensor {name} is {dtype}: the only quantized format supported is MXFP8")
    if scales not in shapes:
        raise StartupError(f"tensor {name} is {dtype}, but the checkpoint lacks its MXFP8 scales, {scales}")
    if len(shape) < 2 or shape[-1] % BLOCK:
        raise StartupError(f"tensor {name} has shape {list(shape)}, which is not rows of MXFP8 blocks of {BLOCK}")
    expected = (*shape[:-1], shape[-1] // BLOCK)
    if dtypes[scales] not in _SCALE_TYPES or shapes[scales] != expected:
        raise StartupError(
            f"tensor {scales} is {dtypes[scales]} of shape {list(shapes[scales])}; "
            f"MXFP8 scales for its weight are U8 of shape {list(expected)}"
        )
    return True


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
