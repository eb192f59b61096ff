"""`farspan plan`: start-up's memory estimate, from a config alone, for devices that need not be present."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch

from farspan.common.errors import StartupError
from farspan.kernels.backend import resolve_device, weight_sizes
from farspan.kernels.platforms import platform_of
from farspan.kernels.specs import PAGE_SIZE
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.host.memory import available_bytes, format_bytes, host_tier_overlap
from farspan.model_worker.loading.quantization.kept import KeptFormats
from farspan.model_worker.models.registry import context_parallel_sizes, sizes_that_divide
from farspan.model_worker.startup.checkpoint import Checkpoint, open_checkpoint, rank_parts
from farspan.model_worker.startup.load_rank import startup_errors
from farspan.model_worker.startup.memory import Footprint
from farspan.model_worker.tools.layouts import Deployment, LayoutPlan, recommend

_HEADINGS = ("Ranks", "DCP", "Weights", "Cache a token", "Room for cache", "Cached tokens", "Longest context")
_MAX_ALTERNATIVES = 3


@dataclass(frozen=True, slots=True)
class Plan:
    config: WorkerConfig
    checkpoint: Checkpoint
    kept: KeptFormats  # in the layout asked for
    on_gpu: bool
    device_bytes: int | None  # None for this machine as it is now
    num_gpus: int | None  # to recommend a layout for
    rank_counts: list[int]  # that divide the model
    estimate: Callable[[int, int], LayoutPlan]

    def layout(self, num_ranks: int, context_parallel_size: int = 1) -> LayoutPlan:
        return self.estimate(num_ranks, context_parallel_size)

    @property
    def asked_for(self) -> LayoutPlan | None:
        """None if the choice is left to the plan."""
        sizes = self.config.tensor_parallel_size, self.config.decode_context_parallel_size
        return None if self.num_gpus and sizes == (1, 1) else self.layout(*sizes)

    @property
    def context(self) -> int:
        """The length that a recommended layout must serve."""
        return self.config.max_model_len or self.checkpoint.model.spec.max_positions

    def layouts(self) -> list[LayoutPlan]:
        """For each number of ranks, without context parallelism and with the most of it; and the one asked for."""
        sizes = {(ranks, 1) for ranks in self.rank_counts}
        if self.config.kv_resident_share == 1:
            sizes |= {(it, context_parallel_sizes(self.checkpoint.model.spec, it)[-1]) for it in self.rank_counts}
        sizes.add((self.config.tensor_parallel_size, self.config.decode_context_parallel_size))
        return [self.layout(*it) for it in sorted(sizes)]

    def recommendation(self) -> Deployment | None:
        return recommend(self._serving_the_context(), self.num_gpus) if self.num_gpus else None

    def check(self) -> None:
        """Raise what start-up would, with the layouts that fit, if the one asked for or every other does not."""
        own, gpus = self.asked_for, self.num_gpus
        if own is None:
            if self.recommendation() is None:
                problem = f"no layout holds {self.context:,} tokens on {gpus} GPUs"
                raise StartupError(f"{problem}; {_alternatives(self._serving_the_context())}")
        elif problem := _too_few_gpus(own, gpus) or own.refusal() or "":
            fitting = [it for it in self.layouts() if not it.refusal()]
            within = [it for it in fitting if not _too_few_gpus(it, gpus)]
            raise StartupError(f"{problem}; {_alternatives(within or fitting)}")

    def _serving_the_context(self) -> list[LayoutPlan]:
        return [it for it in self.layouts() if it.cached_tokens >= self.context and not it.refusal()]

    def describe(self) -> str:
        config, spec = self.config, self.checkpoint.model.spec
        whole = rank_parts(self.checkpoint, replace(config, tensor_parallel_size=1, decode_context_parallel_size=1))
        parameters = sum(entry.size for entry in whole.tensors().values())
        formats = [name for name, _ in Counter(map(str, self.kept.formats.values())).most_common()] or [config.dtype]
        weights = " and ".join(formats) + "," * (len(formats) > 1)
        cache_dtype = config.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        memory = "the memory that is free here" if self.device_bytes is None else format_bytes(self.device_bytes)
        device = f"GPUs with {memory}, used up to {config.gpu_memory_utilization:.0%}" if self.on_gpu else None
        rows = [_HEADINGS, *map(self._row, self.layouts())]
        for heading, count in _tiers(config).items():
            tokens = [f"{count(it.footprint, it.config) * PAGE_SIZE:,}" for it in self.layouts()]
            rows = [(*row, cell) for row, cell in zip(rows, [heading, *tokens], strict=True)]
        if self.checkpoint.model.bounded_spec:
            rows = [(*row, *cells) for row, cells in zip(rows, self._bounded_columns(), strict=True)]
        resident = f"A rank holds {100 * config.kv_resident_share:g}% of the sparse layers' keys and values."
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            [
                f"{spec.architecture}: {parameters / 1e9:.2f} billion parameters, {spec.max_positions:,} positions",
                f"Weights in {weights} and the cache in {cache_dtype}, on {device or f'a CPU with {memory}'}",
                "",
                *("  ".join(map(str.rjust, row, widths)) for row in rows),
                "",
                "Figures are for one rank, and * marks the layout asked for. DCP is --decode-context-parallel-size.",
                *self.kept.notes(),
                *([resident] if config.kv_resident_share < 1 else []),
                *(["Start-up also keeps room for its largest step, which it measures."] if self.on_gpu else []),
                *self._recommendation_lines(),
            ]
        )

    def _recommendation_lines(self) -> Iterator[str]:
        if best := self.recommendation():
            yield ""
            yield f"For {self.num_gpus} GPUs and a context of {self.context:,} tokens (computed, not measured):"
            yield f"  --workers {best.num_workers} {best.layout.flags}"

    def _bounded_columns(self) -> Iterator[tuple[str, str]]:
        yield "State a sequence" if self.checkpoint.model.is_recurrent else "Windows a sequence", "Sequences"
        for layout in self.layouts():
            bounded, num_pages = (
                layout.footprint.bounded,
                layout.footprint.num_bounded_pages(layout.config, layout.cache_bytes),
            )
            assert bounded is not None
            count = bounded.sequences_in(num_pages) if layout.cached_tokens else 0
            yield format_bytes(bounded.spec.pages_per_sequence * bounded.page_bytes), f"{count:,}"

    def _row(self, layout: LayoutPlan) -> tuple[str, ...]:
        return (
            f"{'* ' if layout is self.asked_for else ''}{layout.sizes[0]}",
            str(layout.sizes[1]),
            format_bytes(layout.footprint.weight_bytes),
            f"{layout.footprint.page_bytes // PAGE_SIZE:,} bytes",
            format_bytes(layout.cache_bytes),
            f"{layout.cached_tokens:,}" if layout.footprint.page_bytes else "any",
            f"{layout.longest_context:,}" if layout.longest_context else "does not fit",
        )


def _too_few_gpus(layout: LayoutPlan, num_gpus: int | None) -> str | None:
    ranks = layout.sizes[0]
    return (
        f"--tensor-parallel-size {ranks} needs more than --num-gpus {num_gpus}" if ranks > (num_gpus or ranks) else None
    )


def _alternatives(fitting: list[LayoutPlan]) -> str:
    if not fitting:
        return "no number of ranks fits, so try --quantization, --kv-cache-dtype fp8 or a lower --max-model-len"
    return f"the smallest layouts that fit are {', '.join(it.flags for it in fitting[:_MAX_ALTERNATIVES])}"


def _tiers(config: WorkerConfig) -> dict[str, Callable[[Footprint, WorkerConfig], int]]:
    host = {"Tokens in host memory": Footprint.host_blocks} if config.kv_offloading_size else {}
    return {**host, **({"Tokens on disk": Footprint.disk_blocks} if config.kv_offload_dir else {})}


def make_plan(config: WorkerConfig, device_bytes: int | None = None, num_gpus: int | None = None) -> Plan:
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

    if num_gpus is not None and not on_gpu:
        raise StartupError("--num-gpus plans for GPUs: give one's memory as --device-memory, without --device cpu")
    if num_gpus is not None and num_gpus < 1:
        raise StartupError(f"--num-gpus must be at least 1, not {num_gpus}")

    @cache
    def layout_plan(size: int, context_parallel_size: int) -> LayoutPlan:
        sized = replace(config, tensor_parallel_size=size, decode_context_parallel_size=context_parallel_size)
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

    counts = list(sizes_that_divide(checkpoint.model.spec, parts.shard))
    return Plan(config, checkpoint, parts.kept, on_gpu, device_bytes, num_gpus, counts, layout_plan)
