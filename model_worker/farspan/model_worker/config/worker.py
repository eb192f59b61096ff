"""A worker's settings. This module does not import torch, so that the CLI can."""

import math
from dataclasses import dataclass

from farspan.common.errors import StartupError
from farspan.model_worker.config.overrides import parse_overrides
from farspan.model_worker.config.speculative import OFF, parse_speculative_config

DTYPES = ("bfloat16", "float32")
LOAD_FORMATS = ("auto", "dummy")
QUANTIZATIONS = ("int8", "int4", "nvfp4", "fp8", "mxfp8")
KV_CACHE_DTYPES = ("auto", "fp8")
ROLES = ("prefill", "decode", "both")
KV_TRANSPORTS = ("auto", "nixl", "disk", "off")
GIB = 1 << 30


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """A worker's flags. None asks for a value that suits the model and the device."""

    model: str  # a hub name or a folder
    device: str = "auto"
    cpu_instruction_set: str | None = None
    dtype: str = "bfloat16"
    load_format: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    language_model_only: bool = False
    tensor_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None  # on each rank
    kv_offloading_size: float | None = None  # GiB of host memory, over all ranks
    kv_offload_dir: str | None = None
    kv_offload_dir_size: float = 64.0  # GiB, over all ranks and workers
    kv_resident_share: float = 1.0  # of the sparse layers' keys and values
    hybrid_cache_share: float = 0.5  # the most of the cache and the host tier that windows or recurrent states get
    gpu_memory_utilization: float = 0.9
    memory_share: float = 1.0  # of the machine's available memory, from which a CPU's default cache is sized
    enforce_eager: bool = False
    enable_prefix_caching: bool = True
    speculative_config: str | None = None  # JSON or "off"; a server on a CPU takes None for n-gram lookup
    tokenizer: str | None = None  # where grammars find the vocabulary, if not in `model`
    revision: str | None = None  # of `model`: a branch, tag or commit
    tokenizer_revision: str | None = None  # of `tokenizer`
    hf_overrides: str | None = None  # JSON that is merged into config.json
    role: str = "both"
    kv_transport: str = "auto"  # with a role, NIXL if it is installed, or else the disk tier's folder
    kv_lease_timeout: float = 10.0  # seconds for which either side of a transfer waits for a silent peer

    def __post_init__(self) -> None:
        named: dict[str, tuple[str, ...]] = {"dtype": DTYPES, "load_format": LOAD_FORMATS}
        named |= {"kv_cache_dtype": KV_CACHE_DTYPES, "role": ROLES, "kv_transport": KV_TRANSPORTS}
        if self.quantization is not None:
            named["quantization"] = QUANTIZATIONS
        for name, choices in named.items():
            if getattr(self, name) not in choices:
                raise StartupError(f"{_flag(name)} must be {' or '.join(choices)}, not {getattr(self, name)!r}")
        minimums = {"max_model_len": 2, "max_num_seqs": 1, "max_num_batched_tokens": 1, "kv_cache_memory_bytes": 1}
        for name, minimum in (minimums | {"tensor_parallel_size": 1, "decode_context_parallel_size": 1}).items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise StartupError(f"{_flag(name)} must be at least {minimum}, not {value}")
        for name in ("gpu_memory_utilization", "memory_share", "kv_resident_share"):
            if not 0 < getattr(self, name) <= 1:
                raise StartupError(f"{_flag(name)} must be in (0, 1], not {getattr(self, name)}")
        if not 0 < self.hybrid_cache_share < 1:
            raise StartupError(f"--hybrid-cache-share must be between 0 and 1, not {self.hybrid_cache_share}")
        if not 0 < self.kv_lease_timeout < math.inf:
            raise StartupError(f"--kv-lease-timeout must be above 0, not {self.kv_lease_timeout}")
        if self.speculative_config is not None and self.speculative_config != OFF:
            parse_speculative_config(self.speculative_config)
        parse_overrides(self.hf_overrides)
        self._check_tiers()

    @property
    def offloads(self) -> bool:
        return bool(self.kv_offloading_size) or self.kv_offload_dir is not None

    @property
    def host_tier_bytes(self) -> int:
        """On each rank."""
        return int((self.kv_offloading_size or 0) * GIB) // self.tensor_parallel_size

    @property
    def disk_tier_bytes(self) -> int:
        return 0 if self.kv_offload_dir is None else int(self.kv_offload_dir_size * GIB)

    def _check_tiers(self) -> None:
        for name in ("kv_offloading_size", "kv_offload_dir_size"):
            if not 0 <= (getattr(self, name) or 0) * GIB < math.inf:
                raise StartupError(f"{_flag(name)} must be a number of GiB, not {getattr(self, name)}")
        if self.kv_offload_dir == "":
            raise StartupError("--kv-offload-dir must name a folder")
        if self.kv_resident_share < 1 and not self.offloads:
            raise StartupError("--kv-resident-share needs --kv-offloading-size or --kv-offload-dir to hold the rest")
        if self.kv_resident_share < 1 < self.decode_context_parallel_size:
            raise StartupError("--kv-resident-share does not work with --decode-context-parallel-size; leave one out")
        if self.offloads and not self.enable_prefix_caching:
            raise StartupError("offloaded blocks are found by their hashes, so offloading needs prefix caching")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
