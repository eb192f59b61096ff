"""`farspan plan`."""

from argparse import Namespace

from farspan.model_worker.config.worker import WorkerConfig
from farspan.services.cli.commands.common import MODEL, REVISION, values_of
from farspan.services.cli.commands.worker import MEMORY_FLAGS
from farspan.services.cli.flags import Command, Flag, size

_DEVICE_MEMORY = Flag(
    "--device-memory", "one GPU's memory, or the machine's with --device cpu; unset measures what is free here", size
)
_NUM_GPUS = Flag("--num-gpus", "recommend a layout for this many GPUs and --max-model-len", size)


def _run(args: Namespace) -> None:
    config = WorkerConfig(**values_of((MODEL, REVISION, *MEMORY_FLAGS), args))
    from farspan.model_worker.tools.plan import make_plan

    plan = make_plan(config, args.device_memory, args.num_gpus)
    print(plan.describe(), flush=True)
    plan.check()


COMMAND = Command(
    "plan",
    "Estimate a model's memory on each device, from its config.",
    (MODEL, REVISION, _DEVICE_MEMORY, _NUM_GPUS, *MEMORY_FLAGS),
    _run,
)
