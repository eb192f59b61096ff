"""`farspan train-draft`."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from farspan.common.errors import StartupError
from farspan.model_worker.config.training import TrainingConfig
from farspan.model_worker.config.worker import WorkerConfig
from farspan.services.cli.commands import worker
from farspan.services.cli.commands.common import MODEL, REVISION, TOKENIZER, TOKENIZER_REVISION, values_of
from farspan.services.cli.flags import Command, Flag, section, size
from farspan.services.cli.revisions import pin_revisions

_DEFAULTS = TrainingConfig(Path())

_PROMPTS = Flag("--prompts", "required: a file with a prompt on each line, or a .jsonl file of chat requests")
_FLAGS = (
    Flag("--output", "required: a new or empty folder for the draft", Path),
    Flag("--minutes", "the time to take: half for the model's replies, half for training", float, _DEFAULTS.minutes),
    Flag("--max-replies", "stop answering after this many replies", size),
    Flag("--max-epochs", "stop training after this many passes over the replies", size, _DEFAULTS.max_epochs),
    Flag("--max-tokens", "the most tokens in a reply", size, _DEFAULTS.max_tokens),
    Flag("--draft-vocab-size", "the tokens that the draft can propose; unset is a sixth, and at most 32,768", size),
    Flag("--seed", "for the replies and the starting weights", int, _DEFAULTS.seed),
)
_FOR_SERVING = ("--spec", "--kv-offload", "--kv-resident")
_MODEL_FLAGS = section("the model", *(flag for flag in worker.MEMORY_FLAGS if not flag.name.startswith(_FOR_SERVING)))


def _run(args: Namespace) -> None:
    from farspan.services.cli.prompt_file import read_prompts

    for name in ("prompts", "output"):
        if getattr(args, name) is None:
            raise StartupError(f"--{name} is required")
    config = TrainingConfig(**values_of(_FLAGS, args))
    target = WorkerConfig(**values_of((MODEL, *_MODEL_FLAGS), args))
    pin_revisions(args, weights=True)
    prompts, stop_token_ids = read_prompts(
        Path(args.prompts).expanduser(), args.model, args.tokenizer, args.revision, args.tokenizer_revision
    )
    from farspan.model_worker.tools.train_draft.distil import train_draft

    cumulative_acceptance = train_draft(replace(target, revision=args.revision), config, prompts, stop_token_ids)
    rates = ", ".join(f"{rate:.0%}" for rate in cumulative_acceptance)
    print(f"Acceptance of the first 1 to {len(cumulative_acceptance)} draft tokens, on held-out replies: {rates}.")
    print(f"Serve with: --speculative-config '{json.dumps({'method': 'eagle3', 'model': str(config.output)})}'")


COMMAND = Command(
    "train-draft",
    "Distil an EAGLE3 draft from a model's own replies.",
    (MODEL, REVISION, _PROMPTS, *_FLAGS, TOKENIZER, TOKENIZER_REVISION, *_MODEL_FLAGS),
    _run,
)
