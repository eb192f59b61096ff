"""Where weights come from: safetensors files, or a random generator."""

import zlib
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from farspan.model_worker.loading.tensor_table import Role, Shape, check_shapes, tensor_table
from farspan.model_worker.models.spec import ModelSpec
from farspan.rpc.checkpoint import read_json
from farspan.rpc.startup import StartupError, one_line

_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_MAX_MAPPED_BYTES = 64 << 20  # pages of a file stay resident until it is closed
_FINGERPRINT_SAMPLES = 61


class WeightSource(Protocol):
    def read(self, name: str) -> Tensor:
        """A tensor of the model's table. It may be a view of a file: copy it and let it go."""

    def fingerprint(self) -> bytes:
        """A digest that tells these weights from others of the same shapes, once all have been read."""


class SafetensorsWeights:
    """A checkpoint folder. Every file's header is checked against the model before any weight is read."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._paths: dict[str, Path] = {}
        shapes: dict[str, Shape] = {}
        needed = tensor_table(spec)
        for path in _shard_paths(folder):
            file = _open(path)
            for name in file.offset_keys():
                header = file.get_slice(name)
                if name in needed and header.get_dtype() not in _FLOAT_TYPES:
                    raise StartupError(f"tensor {name} is {header.get_dtype()}: quantized weights are not supported")
                if name in self._paths:
                    raise StartupError(f"tensor {name!r} is in both {self._paths[name].name} and {path.name}")
                self._paths[name], shapes[name] = path, tuple(header.get_shape())
        check_shapes(spec, shapes)
        self._digest = sha256()
        self._file: Any = None
        self._file_path: Path | None = None
        self._mapped_bytes = 0

    def read(self, name: str) -> Tensor:
        path = self._paths[name]
        if path != self._file_path or self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._file, self._file_path, self._mapped_bytes = _open(path), path, 0
        tensor: Tensor = self._file.get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        # A sample of each tensor tells fine-tunes apart at no cost; hashing every byte would double the load time.
        samples = tensor.flatten()[:: tensor.numel() // _FINGERPRINT_SAMPLES + 1]
        self._digest.update(samples.float().numpy().tobytes())
        return tensor

    def fingerprint(self) -> bytes:
        return self._digest.digest()


class RandomWeights:
    """Weights that keep activations near unit size. A tensor depends only on its name and the kind of device."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec = spec
        self._table = tensor_table(spec)
        self._device = device

    def read(self, name: str) -> Tensor:
        entry = self._table[name]
        mean, deviation = {
            Role.NORM: (1 - self._spec.norm_offset, 0.1),
            Role.BIAS: (0.0, 0.01),
            Role.EMBEDDING: (0.0, 1 / self._spec.embedding_scale),
        }.get(entry.role, (0.0, entry.shape[-1] ** -0.5))
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(entry.shape, device=self._device).normal_(mean, deviation, generator=generator)
        return values if entry.keeps_float32 else values.bfloat16()

    def fingerprint(self) -> bytes:
        return f"random on {self._device.type}".encode()


def _shard_paths(folder: Path) -> list[Path]:
    if (folder / _INDEX_FILE).exists():
        files = read_json(folder / _INDEX_FILE).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise StartupError(f"{folder / _INDEX_FILE} has no weight_map from tensor names to file names")
        for name in files.values():
            if Path(name).name != name:
                raise StartupError(f"{folder / _INDEX_FILE} names a file outside its folder: {name!r}")
        return [folder / name for name in sorted(set(files.values()))]
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    raise StartupError(
        f"{folder} has neither {_SINGLE_FILE} nor {_INDEX_FILE}; --load-format dummy runs with random weights"
    )


def _open(path: Path) -> Any:
    if not path.is_file():
        raise StartupError(f"weight file {path} is missing")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"weight file {path} is damaged or unreadable: {one_line(error)}") from error
