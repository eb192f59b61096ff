"""`farspan serve`."""

import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from farspan.common.errors import StartupError
from farspan.rpc.addresses import join_address, require_free
from farspan.services.cli.commands import gateway, parser, preprocessor, worker
from farspan.services.cli.commands.common import (
    DOWNLOAD_DIR,
    LOG_FLAGS,
    MODEL,
    OTLP_TRACES_ENDPOINT,
    REVISION,
    SERVICE_SECRET,
    SERVICE_SSL_FLAGS,
    TOKENIZER,
    TOKENIZER_REVISION,
    service_tls_of,
)
from farspan.services.cli.flags import Command, Flag, section, size, to_argv, to_environ
from farspan.services.cli.revisions import pin_revisions
from farspan.services.cli.vllm_flags import VLLM_FLAGS
from farspan.services.supervisor.child import Service
from farspan.services.supervisor.resources import assign_resources
from farspan.services.supervisor.supervisor import Supervisor

logger = logging.getLogger(__name__)

_MAX_WORKERS = 256

_WORKERS = Flag("--workers", "copies of the model, which share this machine's cores, memory and GPUs", size, 1)
_PREFILL_WORKERS = Flag("--prefill-workers", "further copies, which compute long prompts for --workers", size, 0)
_FLAGS = (
    MODEL,
    Flag("--config", "a YAML file of flags, which the command line and the variables override"),
    REVISION,
    DOWNLOAD_DIR,
    _WORKERS,
    _PREFILL_WORKERS,
    OTLP_TRACES_ENDPOINT,
    *LOG_FLAGS,
    SERVICE_SECRET,
    *SERVICE_SSL_FLAGS,
    *section("the API and routing", *gateway.FLAGS),
    *section("the model and its cache", *(flag for flag in worker.FLAGS if flag not in gateway.FLAGS)),
    *section("prompts", TOKENIZER, TOKENIZER_REVISION, *preprocessor.FLAGS),
)


def _roles_by_name(args: Namespace) -> dict[str, str]:
    def names(stem: str, count: int) -> list[str]:
        return [stem] if count == 1 else [f"{stem}-{index}" for index in range(count)]

    roles = dict.fromkeys(names("worker", args.workers), "decode" if args.prefill_workers else "both")
    return roles | dict.fromkeys(names("prefill-worker", args.prefill_workers), "prefill")


def services_of(args: Namespace, address_of: Callable[[str], str]) -> Iterator[Service]:
    def service(command: Command, name: str, **own: Any) -> Service:
        values = vars(args) | {"listen": address_of(name)} | own
        return Service(name, command.name, to_argv(command.flags, values), to_environ(command.flags, values))

    roles = _roles_by_name(args)
    assigned = assign_resources(len(roles), args.device, args.tensor_parallel_size)
    for (name, role), resources in zip(roles.items(), assigned, strict=True):
        utilization = args.gpu_memory_utilization * resources.gpu_fraction
        plain = service(
            worker.COMMAND, name, role=role, memory_share=1 / len(roles), gpu_memory_utilization=utilization
        )
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(resources.gpus)} if resources.gpus else {}
        yield replace(plain, environ={**plain.environ, **gpus}, cores=resources.cores)
    yield service(preprocessor.COMMAND, "preprocessor")
    yield service(parser.COMMAND, "parser")
    yield service(
        gateway.COMMAND,
        "gateway",
        worker_address=[address_of(name) for name in roles],
        preprocessor_address=address_of("preprocessor"),
        parser_address=address_of("parser"),
    )


def _run(args: Namespace) -> None:
    if ignored := getattr(args, "ignored_flags", ()):
        logger.info("these flags of vLLM's are not needed here, and have no effect: %s", " ".join(ignored))
    # Refuse what can be refused before anything is downloaded or loaded.
    worker.config_of(Namespace(**vars(args), role="prefill" if args.prefill_workers else "both"))
    service_tls_of(args)
    if not 1 <= args.workers <= _MAX_WORKERS:
        raise StartupError(f"--workers must be from 1 to {_MAX_WORKERS}, not {args.workers}")
    if args.prefill_workers > _MAX_WORKERS:
        raise StartupError(f"--prefill-workers must be from 0 to {_MAX_WORKERS}, not {args.prefill_workers}")
    if args.port == args.grpc_port != 0:
        raise StartupError(f"--port and --grpc-port are both {args.port}")
    for number in (args.port, args.grpc_port):
        require_free(join_address(args.host, number))
    pin_revisions(args, weights=args.load_format != "dummy")
    with Supervisor(args.shutdown_timeout) as supervisor:
        for service in services_of(args, supervisor.address_of):
            supervisor.start(service)
        supervisor.run()


COMMAND = Command("serve", "Serve a model over HTTP and gRPC.", _FLAGS, _run, VLLM_FLAGS)
