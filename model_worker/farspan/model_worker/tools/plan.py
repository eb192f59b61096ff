"""`farspan plan`: start-up's memory estimate, from a config alone, for devices that need not be present."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from farspan.kernels.backend import resolve_device, weight_sizes
from farspan.kernels.platforms import platform_of
from farspan.kernels.specs import PAGE_SIZE
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.host.memory import available_bytes, format_bytes, host_tier_overlap
from farspan.model_worker.loading.quantization.kept import KeptFormats
from farspan.model_worker.models.registry import sizes_that_divide
from farspan.model_worker.startup.checkpoint import Checkpoint, open_checkpoint, rank_parts
from farspan.model_worker.startup.load_rank import startup_errors
from farspan.model_worker.startup.memory import Footprint

_HEADINGS = ("Ranks", "Weights", "Cache a token", "Room for cache", "Cached tokens", "Longest context")


@dataclass(frozen=True, slots=True)
class LayoutPlan:
    """For the leading rank, which holds the most."""

    footprint: Footprint
    available_bytes: int  # for weights and cache
    cache_bytes: int
    config: WorkerConfig

    @property
    def cached_tokens(self) -> int:
        return self.footprint.num_pages(self.config, self.cache_bytes) * PAGE_SIZE

    @property
    def longest_context(self) -> int:
        return min(self.cached_tokens, self.footprint.max_positions)


@dataclass(frozen=True, slots=True)
class Plan:
    config: WorkerConfig
    checkpoint: Checkpoint
    kept: KeptFormats  # in the layout asked for
    on_gpu: bool
    device_bytes: int | None  # None for this machine as it is now
    layouts: dict[int, LayoutPlan]  # by the number of ranks

    def check(self) -> None:
        """Raise what start-up would, if the config's own layout does not fit."""
        own = self.layouts[self.config.tensor_parallel_size]
        own.footprint.check_fits(self.config, own.available_bytes, "each rank")
        own.footprint.capacity(self.config, own.cache_bytes)

    def describe(self) -> str:
        config, spec = self.config, self.checkpoint.model.spec
        whole = rank_parts(self.checkpoint, replace(config, tensor_parallel_size=1))
        parameters = sum(entry.size for entry in whole.tensors().values())
        formats = [name for name, _ in Counter(map(str, self.kept.formats.values())).most_common()] or [config.dtype]
        weights = " and ".join(formats) + "," * (len(formats) > 1)
        cache = config.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        memory = "the memory that is free here" if self.device_bytes is None else format_bytes(self.device_bytes)
        device = f"GPUs with {memory}, used up to {config.gpu_memory_utilization:.0%}" if self.on_gpu else None
        rows = [_HEADINGS, *(self._row(size, layout) for size, layout in self.layouts.items())]
        for heading, count in _tiers(config).items():
            tokens = [f"{count(it.footprint, it.config) * PAGE_SIZE:,}" for it in self.layouts.values()]
            rows = [(*row, cell) for row, cell in zip(rows, [heading, *tokens], strict=True)]
        if self.checkpoint.model.bounded_spec:
            rows = [(*row, *cells) for row, cells in zip(rows, self._bounded_columns(), strict=True)]
        resident = f"A rank holds {100 * config.kv_resident_share:g}% of the sparse layers' keys and values."
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            [
                f"{spec.architecture}: {parameters / 1e9:.2f} billion parameters, {spec.max_positions:,} positions",
                f"Weights in {weights} and the cache in {cache}, on {device or f'a CPU with {memory}'}",
                "",
                *("  ".join(map(str.rjust, row, widths)) for row in rows),
                "",
                "Figures are for one rank, and * marks the layout asked for.",
                *self.kept.notes(),
                *([resident] if config.kv_resident_share < 1 else []),
                *(["Start-up also keeps room for its largest step, which it measures."] if self.on_gpu else []),
            ]
        )

    def _bounded_columns(self) -> Iterator[tuple[str, str]]:
        yield "State a sequence" if self.checkpoint.model.is_recurrent else "Windows a sequence", "Sequences"
        for layout in self.layouts.values():
            bounded, num_pages = (
                layout.footprint.bounded,
                layout.footprint.num_bounded_pages(layout.config, layout.cache_bytes),
            )
            assert bounded is not None
            count = bounded.sequences_in(num_pages) if layout.cached_tokens else 0
            yield format_bytes(bounded.spec.pages_per_sequence * bounded.page_bytes), f"{count:,}"

    def _row(self, size: int, layout: LayoutPlan) -> tuple[str, ...]:
        return (
            f"{'* ' if size == self.config.tensor_parallel_size else ''}{size}",
            format_bytes(layout.footprint.weight_bytes),
            f"{layout.footprint.page_bytes // PAGE_SIZE:,} bytes",
            format_bytes(layout.cache_bytes),
            f"{layout.cached_tokens:,}" if layout.footprint.page_bytes else "any",
            f"{layout.longest_context:,}" if layout.longest_context else "does not fit",
        )


def _tiers(config: WorkerConfig) -> dict[str, Callable[[Footprint, WorkerConfig], int]]:
    host = {"Tokens in host memory": Footprint.host_blocks} if config.kv_offloading_size else {}
    return {**host, **({"Tokens on disk": Footprint.disk_blocks} if config.kv_offload_dir else {})}


def make_plan(config: WorkerConfig, device_bytes: int | None = None) -> Plan:
    """`device_bytes` is one GPU's memory or, if the config names the CPU, the machine's, which all ranks share."""
    checkpoint = open_checkpoint(config, weights=False)
    stored = checkpoint.known_formats(config.load_format)
    parts = rank_parts(checkpoint, config, 0, stored)  # refuses a layout that does not divide the model
    with startup_errors():
        is_imagined = device_bytes is not None and config.device.partition(":")[0] in ("auto", "cuda")
        device = torch.device("cuda") if is_imagined else resolve_device(config.device)
        sizes = weight_sizes(device, getattr(torch, config.dtype), config.cpu_instruction_set)
    platform = platform_of(device)
    on_gpu = platform.has_own_memory

    def layout_plan(size: int) -> LayoutPlan:
        sized = replace(config, tensor_parallel_size=size)
        footprint = rank_parts(checkpoint, sized, 0, stored).footprint(
            sizes, 1 if config.kv_cache_dtype == "fp8" else sizes.dtype.itemsize, platform
        )
        if device_bytes is None:
            available = available_bytes(config, platform, size)
        elif on_gpu:
            available = int(device_bytes * (1 if config.kv_cache_memory_bytes else config.gpu_memory_utilization))
        else:
            available = device_bytes // size - platform.spare_bytes - host_tier_overlap(config, platform)
        room = available - footprint.weight_bytes
        if config.kv_cache_memory_bytes:
            room = config.kv_cache_memory_bytes if config.kv_cache_memory_bytes <= room else 0
        elif on_gpu:
            room -= platform.spare_bytes + footprint.tower_working_bytes
        return LayoutPlan(footprint, available, max(0, room), sized)

    counts = sizes_that_divide(checkpoint.model.spec, parts.shard)
    return Plan(config, checkpoint, parts.kept, on_gpu, device_bytes, {size: layout_plan(size) for size in counts})
