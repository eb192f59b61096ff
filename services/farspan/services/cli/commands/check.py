"""`farspan check`."""

from argparse import Namespace

from farspan.model_worker.config.worker import WorkerConfig
from farspan.services.cli.commands.common import MODEL, REVISION, values_of
from farspan.services.cli.commands.worker import KERNEL_FLAGS
from farspan.services.cli.flags import Command

_FLAGS = (MODEL, REVISION, *KERNEL_FLAGS)


def _run(args: Namespace) -> None:
    config = WorkerConfig(**values_of(_FLAGS, args))
    from farspan.model_worker.startup.self_check import report

    text, failure = report(config)
    print(text, flush=True)
    if failure:
        raise failure


COMMAND = Command("check", "Check the kernels on this processor or GPU, at a model's shapes.", _FLAGS, _run)
