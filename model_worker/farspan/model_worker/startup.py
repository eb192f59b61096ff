"""From settings to an engine that is ready: check, load, size the cache, warm up."""

import gc
import json
import logging
from hashlib import sha256

import torch
from torch import Tensor

from farspan.kernels.backends import load_backend, resolve_device
from farspan.kernels.interface import Ops
from farspan.kernels.specs import PAGE_SIZE, UnsupportedError
from farspan.kv_store.block_pool import BlockPool
from farspan.model_worker import host_memory
from farspan.model_worker.capacity import GIB, Footprint, format_bytes
from farspan.model_worker.config import WorkerConfig
from farspan.model_worker.engine import Engine, EngineInfo
from farspan.model_worker.loading.loader import load_decoder
from farspan.model_worker.loading.sources import RandomWeights, SafetensorsWeights, WeightSource
from farspan.model_worker.loading.tensor_table import tensor_table, weight_bytes
from farspan.model_worker.models import model_spec
from farspan.model_worker.models.decoder import Decoder
from farspan.model_worker.models.spec import ModelSpec
from farspan.model_worker.progress import progress
from farspan.model_worker.running import rehearsal
from farspan.model_worker.running.decode_graphs import CudaRecorder
from farspan.model_worker.running.executor import DeviceExecutor
from farspan.model_worker.running.runner import Runner
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.rpc.checkpoint import read_json, resolve_checkpoint
from farspan.rpc.startup import StartupError, one_line

logger = logging.getLogger(__name__)

_DEFAULT_MAX_NUM_SEQS = {"cpu": 64, "cuda": 256}
_DEFAULT_MAX_NUM_BATCHED_TOKENS = {"cpu": 2048, "cuda": 8192}
_HOST_WORKING_BYTES = GIB // 2  # compiled kernels, activations and workspaces
_GPU_MARGIN_BYTES = GIB // 2  # kernels loaded later, graphs, and the allocator's fragments


def start_engine(
    config: WorkerConfig, ops: Ops | None = None, *, overlap: bool | None = None, warm_up: bool = True
) -> Engine:
    """Raises `StartupError`. `ops` overrides the config's device and dtype; `overlap` is on by default on a GPU."""
    try:
        ops = ops or load_backend(resolve_device(config.device), getattr(torch, config.dtype))
        return _start(config, ops, ops.device.type == "cuda" if overlap is None else overlap, warm_up)
    except UnsupportedError as error:
        raise StartupError(str(error)) from error
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"too little memory: {one_line(error)}") from error


def _start(config: WorkerConfig, ops: Ops, overlap: bool, warm_up: bool) -> Engine:
    kind, dtype_name = ops.device.type, str(ops.dtype).removeprefix("torch.")
    folder = resolve_checkpoint(config.model, weights=config.load_format != "dummy")
    if not (folder / "config.json").exists():
        raise StartupError(f"{folder} has no config.json")
    model_config = read_json(folder / "config.json")
    spec = model_spec(model_config)
    if kind == "cuda":
        torch.cuda.set_device(ops.device)
    for attention in {layer.attention for layer in spec.layers}:
        ops.new_cache(attention, 1)  # refuses a geometry that the kernels cannot run

    value_bytes = ops.dtype.itemsize
    page_bytes = spec.cached_values_per_token * PAGE_SIZE * value_bytes
    footprint = Footprint(weight_bytes(spec, value_bytes), page_bytes, spec.max_positions)
    available = _available_bytes(config, ops.device)
    footprint.check_fits(config, available, "the GPU" if kind == "cuda" else "this machine")
    source = RandomWeights(spec, ops.device) if config.load_format == "dummy" else SafetensorsWeights(folder, spec)
    decoder = _load(spec, ops, source, footprint)
    identity = sha256(json.dumps([model_config, dtype_name], sort_keys=True).encode() + source.fingerprint())
    del source  # unmaps the last file

    max_tokens = config.max_num_batched_tokens or _DEFAULT_MAX_NUM_BATCHED_TOKENS[kind]
    max_num_seqs = min(config.max_num_seqs or _DEFAULT_MAX_NUM_SEQS[kind], max_tokens)
    sampler = Sampler(spec.vocab_size, ops.device)
    logger.info("Preparing the kernels for %s; the first start compiles them", ops.name)
    if config.kv_cache_memory_bytes:
        cache_bytes = config.kv_cache_memory_bytes
    elif kind == "cuda":
        trial = Runner(DeviceExecutor(decoder, 1, max_num_seqs, config.max_model_len or spec.max_positions), sampler)
        cache_bytes = _gpu_cache_bytes(config, trial, max_tokens)
    else:
        cache_bytes = footprint.host_cache_bytes(config, available - footprint.weight_bytes)
    capacity = footprint.capacity(config, cache_bytes)
    runner = Runner(DeviceExecutor(decoder, capacity.num_pages, max_num_seqs, capacity.max_model_len), sampler)
    if warm_up:
        rehearsal.warm_up(runner, max_tokens)
    if kind == "cuda" and not config.enforce_eager:
        runner.executor.record_graphs(CudaRecorder(), max_num_seqs)
    host_memory.release_free_heap()

    _log_capacity(spec, capacity.max_model_len, capacity.num_pages, page_bytes)
    budget = StepBudget(max_tokens, spec.doubling_depth)
    scheduler = Scheduler(BlockPool(capacity.num_pages), budget, max_num_seqs, config.enable_prefix_caching)
    info = EngineInfo(
        identity.hexdigest(), spec.architecture, ops.name, dtype_name, spec.vocab_size, capacity.max_model_len
    )
    return Engine(info, scheduler, runner, overlap)


def _load(spec: ModelSpec, ops: Ops, source: WeightSource, footprint: Footprint) -> Decoder:
    task = f"Loading {format_bytes(footprint.weight_bytes)} of {spec.architecture} weights"
    with progress(task, sum(entry.size for entry in tensor_table(spec).values())) as advance:

        def read(name: str) -> Tensor:
            tensor = source.read(name)
            advance(tensor.numel())
            return tensor

        return load_decoder(spec, ops, read)


def _available_bytes(config: WorkerConfig, device: torch.device) -> int:
    """Room for more weights and cache. On a GPU, a cache of a given size is not held to the utilization."""
    if device.type != "cuda":
        return host_memory.available_bytes() - _HOST_WORKING_BYTES
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if config.kv_cache_memory_bytes:
        return free
    return min(free, int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device))


def _gpu_cache_bytes(config: WorkerConfig, trial: Runner, max_num_batched_tokens: int) -> int:
    """What is left beside the largest step, and beside the largest decode step, whose memory the graphs keep."""
    reserve = _GPU_MARGIN_BYTES + _peak_step_bytes(trial, max_num_batched_tokens)
    if not config.enforce_eager:
        reserve += _peak_step_bytes(trial, trial.executor.max_num_seqs)
    return _available_bytes(config, trial.device) - reserve


def _peak_step_bytes(trial: Runner, num_tokens: int) -> int:
    device = trial.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    at_rest = torch.cuda.memory_reserved(device)
    rehearsal.rehearse_largest_step(trial, num_tokens)
    return torch.cuda.max_memory_reserved(device) - at_rest


def _log_capacity(spec: ModelSpec, max_model_len: int, num_pages: int, page_bytes: int) -> None:
    tokens, size = f"{num_pages * PAGE_SIZE:,}", format_bytes(num_pages * page_bytes)
    logger.info("The KV cache holds %s tokens (%s); a request may have %s", tokens, size, f"{max_model_len:,}")
    if max_model_len > spec.max_positions:
        logger.warning("--max-model-len exceeds the %d positions that the model was made for", spec.max_positions)
