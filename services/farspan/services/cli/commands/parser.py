"""`farspan parser`."""

from argparse import Namespace

from farspan.services.cli.commands.common import TOKENIZER, inner_service
from farspan.services.cli.flags import Flag

_MODEL = Flag("model", "a hub name or folder with the tokenizer for token ids; unset takes only text")


def _run(args: Namespace) -> None:
    from farspan.parser_service.service import run_parser

    run_parser(args.tokenizer or args.model, args.listen)


COMMAND = inner_service("parser", (_MODEL, TOKENIZER), _run)
