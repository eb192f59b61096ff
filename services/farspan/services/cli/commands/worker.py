"""`farspan worker`."""

import gc
from argparse import ArgumentTypeError, Namespace
from dataclasses import replace

from farspan.checkpoint.files import resolve_commit
from farspan.model_worker.config.serving import ServingConfig
from farspan.model_worker.config.worker import (
    DTYPES,
    KV_CACHE_DTYPES,
    KV_TRANSPORTS,
    LOAD_FORMATS,
    QUANTIZATIONS,
    ROLES,
    WorkerConfig,
)
from farspan.model_worker.distributed.rank_info import launched_rank_info
from farspan.rpc.addresses import bracket_ipv6, require_free
from farspan.services.cli.commands.common import (
    DEFAULT_MODEL,
    MODEL,
    REDIS_URL,
    REVISION,
    SHUTDOWN_TIMEOUT,
    TOKENIZER,
    TOKENIZER_REVISION,
    inner_service,
    values_of,
)
from farspan.services.cli.flags import Flag, seconds, size, size_or_auto, switch, synonyms
from farspan.services.cli.revisions import settle_revisions

_DEFAULTS = WorkerConfig(DEFAULT_MODEL)
_STORED_FORMATS = ("awq", "gptq", "modelopt", "compressed-tensors", "mxfp4")  # how vLLM's names for them start


def _quantization(text: str) -> str:
    if text.startswith(_STORED_FORMATS):
        raise ArgumentTypeError(f"leave it out: a checkpoint that is stored as {text} is recognized by its config")
    return text


# The flags that decide which kernels run, and at what shapes. `farspan check` has them too.
KERNEL_FLAGS = (
    Flag("--device", "auto, cpu or cuda", default=_DEFAULTS.device),
    Flag(
        "--cpu-instruction-set", "the CPU kernels' instruction set, such as avx2; unset is the fastest that runs here"
    ),
    Flag("--dtype", " or ".join(DTYPES), synonyms(auto="bfloat16", float="float32"), _DEFAULTS.dtype),
    Flag(
        "--quantization",
        f"{', '.join(QUANTIZATIONS)}: quantizes the weights as they are loaded",
        _quantization,
        aliases=("-q",),
    ),
    Flag(
        "--kv-cache-dtype",
        " or ".join(KV_CACHE_DTYPES) + "; auto is --dtype",
        synonyms(fp8_e4m3="fp8"),
        _DEFAULTS.kv_cache_dtype,
    ),
    Flag(
        "--tensor-parallel-size",
        "the ranks to shard the model across",
        size,
        _DEFAULTS.tensor_parallel_size,
        aliases=("-tp",),
    ),
    Flag(
        "--decode-context-parallel-size",
        "the ranks among which to split KV blocks that each would otherwise hold",
        size,
        _DEFAULTS.decode_context_parallel_size,
        aliases=("-dcp",),
    ),
    Flag(
        "--enable-expert-parallel",
        "shard by expert, not within each expert",
        switch,
        _DEFAULTS.enable_expert_parallel,
        aliases=("-ep",),
    ),
    Flag("--hf-overrides", "JSON to merge into the model's config.json, such as a rope_scaling for YaRN", is_json=True),
    Flag("--language-model-only", "leave out the vision tower", switch, _DEFAULTS.language_model_only),
    Flag(
        "--speculative-config",
        "JSON with a method (eagle3 or ngram), or off; unset is ngram on a CPU",
        aliases=("-sc",),
        is_json=True,
    ),
)
# The flags that decide what fits. `farspan plan` has them too.
MEMORY_FLAGS = (
    *KERNEL_FLAGS,
    Flag("--max-model-len", "the most tokens in a prompt and its output together, or auto", size_or_auto),
    Flag("--kv-cache-memory-bytes", "the size of the KV cache on each rank", size),
    Flag("--kv-offloading-size", "GiB of host memory for evicted KV blocks, over all ranks", float),
    Flag("--kv-offload-dir", "a folder that keeps KV blocks across restarts, and that workers may share"),
    Flag("--kv-offload-dir-size", "the most GiB to keep there", float, _DEFAULTS.kv_offload_dir_size),
    Flag("--kv-resident-share", "the fraction of sparse layers' KV on the device", float, _DEFAULTS.kv_resident_share),
    Flag("--hybrid-cache-share", "the cache's fraction for windows or states", float, _DEFAULTS.hybrid_cache_share),
    Flag("--gpu-memory-utilization", "the fraction of a GPU's memory to use", float, _DEFAULTS.gpu_memory_utilization),
)
_ENGINE_FLAGS = (
    *MEMORY_FLAGS,
    Flag(
        "--load-format",
        " or ".join(LOAD_FORMATS) + " (random weights)",
        synonyms(safetensors="auto", fastsafetensors="auto"),
        _DEFAULTS.load_format,
    ),
    Flag("--max-num-seqs", "the most requests in one step", size),
    Flag("--max-num-batched-tokens", "the most tokens in one step", size),
    Flag("--enforce-eager", "do not capture CUDA graphs or CPU graphs", switch, _DEFAULTS.enforce_eager),
    Flag("--enable-prefix-caching", "reuse the KV of earlier prompts", switch, _DEFAULTS.enable_prefix_caching),
    Flag("--kv-transport", f"how KV blocks reach peers: {', '.join(KV_TRANSPORTS)}", default=_DEFAULTS.kv_transport),
    Flag("--kv-lease-timeout", "seconds to wait for a silent peer in a transfer", seconds, _DEFAULTS.kv_lease_timeout),
)
# `farspan serve` has these too, and passes them on.
FLAGS = (
    *_ENGINE_FLAGS,
    REDIS_URL,
    SHUTDOWN_TIMEOUT,
    Flag("--step-timeout", "turn unhealthy when a step takes more seconds", seconds, ServingConfig().step_timeout_s),
)
_OWN_FLAGS = (
    Flag(
        "--advertise-address",
        "the address to register in Redis; unset is --listen, with this host for 0.0.0.0",
        bracket_ipv6,
    ),
    Flag("--memory-share", "the fraction of host memory that a CPU's default KV cache is sized from", float, 1.0),
    Flag("--role", f"the worker's pool: {', '.join(ROLES)}", default=_DEFAULTS.role),
)


def config_of(args: Namespace) -> WorkerConfig:
    """The worker's config. Raises `StartupError` for settings that cannot work, without loading anything."""
    _serving_config(args)
    memory_share = getattr(args, "memory_share", _DEFAULTS.memory_share)
    flags = (MODEL, REVISION, *_ENGINE_FLAGS, TOKENIZER, TOKENIZER_REVISION)
    role = getattr(args, "role", _DEFAULTS.role)
    return WorkerConfig(**values_of(flags, args), memory_share=memory_share, role=role)


def _serving_config(args: Namespace) -> ServingConfig:
    address = getattr(args, "advertise_address", None)
    return ServingConfig(args.redis_url, address, args.step_timeout, args.shutdown_timeout)


def _pinned(config: WorkerConfig) -> WorkerConfig:
    """The config with a commit for its revision, since followers and grammars find the model's files later."""
    commit = resolve_commit(config.model, weights=config.load_format != "dummy", revision=config.revision)
    return replace(config, revision=commit)


def _run(args: Namespace) -> None:
    settle_revisions(args)
    config = config_of(args)
    placement = launched_rank_info(config.tensor_parallel_size)
    if placement is not None and not placement.leads:
        from farspan.model_worker.startup.follower import run_follower

        run_follower(_pinned(config), args.shutdown_timeout)
        return
    require_free(args.listen)
    gc.disable()  # collections would take a quarter of the time that torch and Numba need to import
    from farspan.model_worker.server.service import run_worker

    gc.freeze()
    gc.enable()
    run_worker(_pinned(config), args.listen, _serving_config(args))


COMMAND = inner_service("worker", (MODEL, REVISION, *FLAGS, *_OWN_FLAGS, TOKENIZER, TOKENIZER_REVISION), _run)
