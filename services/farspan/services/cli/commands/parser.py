"""`farspan parser`."""

from argparse import Namespace

from farspan.services.cli.commands.common import REVISION, TOKENIZER, TOKENIZER_REVISION, inner_service
from farspan.services.cli.flags import Flag
from farspan.services.cli.revisions import settle_revisions

_MODEL = Flag("model", "a hub name or folder with the tokenizer for token ids; unset takes only text")


def _run(args: Namespace) -> None:
    from farspan.parser_service.server.service import run_parser

    settle_revisions(args)
    run_parser(args.tokenizer or args.model, args.listen, args.tokenizer_revision if args.tokenizer else args.revision)


COMMAND = inner_service("parser", (_MODEL, REVISION, TOKENIZER, TOKENIZER_REVISION), _run)
