"""`farspan worker`."""

from argparse import Namespace

from farspan.model_worker.config import DTYPES, LOAD_FORMATS, WorkerConfig
from farspan.rpc.addresses import require_free
from farspan.services.cli.commands.common import DEFAULT_MODEL, MODEL, TOKENIZER, inner_service, values_of
from farspan.services.cli.flags import Flag, size, switch

_DEFAULTS = WorkerConfig(DEFAULT_MODEL)

# `farspan serve` has these too, and passes them on.
FLAGS = (
    Flag("--device", "auto, cpu or cuda", default=_DEFAULTS.device),
    Flag("--dtype", " or ".join(DTYPES), default=_DEFAULTS.dtype),
    Flag("--load-format", " or ".join(LOAD_FORMATS) + " (random weights)", default=_DEFAULTS.load_format),
    Flag("--max-model-len", "the most tokens in a prompt and its output together", size),
    Flag("--max-num-seqs", "the most requests in one step", size),
    Flag("--max-num-batched-tokens", "the most tokens in one step", size),
    Flag("--kv-cache-memory-bytes", "the size of the KV cache", size),
    Flag("--gpu-memory-utilization", "the share of a GPU's memory to use", float, _DEFAULTS.gpu_memory_utilization),
    Flag("--enforce-eager", "do not use CUDA graphs", switch, _DEFAULTS.enforce_eager),
    Flag("--enable-prefix-caching", "reuse the KV of earlier prompts", switch, _DEFAULTS.enable_prefix_caching),
)


def config_of(args: Namespace) -> WorkerConfig:
    """Raises StartupError for settings that cannot work, without loading anything."""
    return WorkerConfig(**values_of((MODEL, *FLAGS, TOKENIZER), args))


def _run(args: Namespace) -> None:
    config = config_of(args)
    require_free(args.listen)
    from farspan.model_worker.service import run_worker

    run_worker(config, args.listen)


COMMAND = inner_service("worker", (MODEL, *FLAGS, TOKENIZER), _run)
