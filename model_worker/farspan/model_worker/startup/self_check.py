"""The kernels' self-check, as start-up runs it and as `farspan check` reports it."""

import platform
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import version

import torch

from farspan.common.errors import StartupError
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.cpu.runtime.isa import available_instruction_sets, host_processor, instruction_set
from farspan.kernels.interface import Ops
from farspan.kernels.self_check import Finding, SelfCheck
from farspan.kernels.shapes import Shape
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.host.progress import progress
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts
from farspan.model_worker.startup.load_rank import rank_backend, startup_errors

_HEADINGS = ("Op", "Sizes", "Error", "Allowed", "Batch-invariant", "Result")


def check_kernels(ops: Ops, shapes: Iterable[Shape], shown: bool = True) -> None:
    """Compile and check the kernels for the shapes that have not passed here yet. Raises `StartupError`."""
    unchecked = [shape for shape in dict.fromkeys(shapes) if not SelfCheck(ops).has_passed(shape)]
    for finding in _findings(ops, unchecked, shown and bool(unchecked)):
        if finding.fault:
            raise StartupError(f"{_failure(ops, finding)}, and report the output of `farspan check`")


def report(config: WorkerConfig) -> tuple[str, StartupError | None]:
    """Run every check of the leading rank, whatever has passed before. Gives the text, and the first failure."""
    size = config.tensor_parallel_size
    with startup_errors():
        ops = rank_backend(config, RankInfo(0, size, 0, 1))
        ops.platform.activate()
        checkpoint = open_checkpoint(config, weights=False)
        parts = rank_parts(checkpoint, config, 0, checkpoint.known_formats(config.load_format))
        findings = list(_findings(ops, list(dict.fromkeys(parts.shapes())), shown=True))
    rows = [_HEADINGS, *map(_row, findings)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    failures = [finding for finding in findings if finding.fault]
    architecture = checkpoint.model.spec.architecture
    lines = [
        f"Model: {config.model} ({architecture}), in {config.dtype}, cache {config.kv_cache_dtype}",
        *_hardware(ops),
        f"System: {platform.platform()}, Python {platform.python_version()}",
        "",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        f"{len(findings) - len(failures)} of {len(findings)} checks passed.",
    ]
    return "\n".join(lines), StartupError(_failure(ops, failures[0])) if failures else None


def _findings(ops: Ops, shapes: list[Shape], shown: bool) -> Iterator[Finding]:
    with progress(f"Compiling and checking the kernels for {ops.name}", len(shapes), shown) as advance:
        for shape in shapes:
            yield from SelfCheck(ops).run(shape)
            advance(1)
    ops.platform.release_memory()


def _row(finding: Finding) -> tuple[str, ...]:
    figures = f"{finding.error:.1e}", f"{finding.tolerance:.0e}", "yes" if finding.is_invariant else "no"
    return finding.op, finding.sizes, *figures, "FAILED" if finding.fault else "ok"


def _hardware(ops: Ops) -> Iterator[str]:
    packages = ["numba", "llvmlite"] if isinstance(ops, CpuOps) else []
    if isinstance(ops, CpuOps):
        processor = host_processor()
        features = " ".join(it[1:] for it in processor.features.split(",") if "+" in it)
        yield f"Kernels: {ops.name}; this processor runs {', '.join(available_instruction_sets())}"
        yield f"Processor: {processor.name}, with {features}"
    else:
        yield f"Kernels: {ops.name}, built by Triton {sys.modules['triton'].__version__}"
        yield f"GPU: {ops.platform.device_name}"
    versions = [f"torch {torch.__version__}", *(f"{name} {version(name)}" for name in ("farspan", *packages))]
    yield f"Packages: {', '.join(versions)}"


def _failure(ops: Ops, finding: Finding) -> str:
    kernels, advice = ops.name, "Try --device cpu"
    if isinstance(ops, CpuOps):
        kernels = ops.isa.name
        others = [it for it in available_instruction_sets() if it != kernels and not instruction_set(it).emulated]
        advice = f"Try --cpu-instruction-set {' or '.join(others)}" if others else "No other instruction set runs here"
    return f"the {kernels} kernel for {finding.op} ({finding.sizes}) failed its self-check: {finding.fault}. {advice}"
