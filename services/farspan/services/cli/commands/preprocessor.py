"""`farspan preprocessor`."""

from argparse import Namespace

from farspan.services.cli.commands.common import MODEL, TOKENIZER, inner_service
from farspan.services.cli.flags import Flag, dialect

# `farspan serve` has these too, and passes them on.
FLAGS = (
    Flag("--chat-template", "a Jinja file to use in place of the checkpoint's chat template"),
    Flag("--tool-call-parser", "the dialect of reasoning and tool calls; unset finds it from the model", dialect),
)


def _run(args: Namespace) -> None:
    from farspan.services.preprocessor.service import run_preprocessor

    run_preprocessor(args.model, args.tokenizer, args.chat_template, args.tool_call_parser, args.listen)


COMMAND = inner_service("preprocessor", (MODEL, TOKENIZER, *FLAGS), _run)
