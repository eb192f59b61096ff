"""A worker's settings. This module does not import torch, so that the CLI can."""

from dataclasses import dataclass

from farspan.rpc.startup import StartupError

DTYPES = ("bfloat16", "float32")
LOAD_FORMATS = ("auto", "dummy")


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """Fields are named for their flags. None asks for a value that suits the model and the device."""

    model: str  # a hub name or a folder
    device: str = "auto"
    dtype: str = "bfloat16"
    load_format: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    enable_prefix_caching: bool = True
    tokenizer: str | None = None  # where grammars find the vocabulary, if not in `model`

    def __post_init__(self) -> None:
        for name, choices in (("dtype", DTYPES), ("load_format", LOAD_FORMATS)):
            if getattr(self, name) not in choices:
                raise StartupError(f"{_flag(name)} must be {' or '.join(choices)}, not {getattr(self, name)!r}")
        minimums = {"max_model_len": 2, "max_num_seqs": 1, "max_num_batched_tokens": 1, "kv_cache_memory_bytes": 1}
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise StartupError(f"{_flag(name)} must be at least {minimum}, not {value}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError(f"--gpu-memory-utilization must be in (0, 1], not {self.gpu_memory_utilization}")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
