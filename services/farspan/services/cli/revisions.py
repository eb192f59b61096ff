"""Which revision of the model and of the tokenizer a command uses."""

from argparse import Namespace

from farspan.checkpoint.files import check_revision, resolve_commit, set_download_dir
from farspan.common.errors import StartupError


def settle_revisions(args: Namespace) -> None:
    """Checks both revision flags, and makes `tokenizer` and `tokenizer_revision` a pair that needs no other flag.

    The tokenizer has the model's revision only if it comes from the model's repository and has none of its own.
    Revisions are looked up in `--download-dir`, so that is set here too.
    """
    if folder := getattr(args, "download_dir", None):
        args.download_dir = set_download_dir(folder)
    if args.model:
        check_revision(args.model, args.revision)
    elif args.revision:
        raise StartupError("--revision needs MODEL")
    if args.tokenizer_revision:
        args.tokenizer = args.tokenizer or args.model
        if not args.tokenizer:
            raise StartupError("--tokenizer-revision needs --tokenizer or MODEL")
        check_revision(args.tokenizer, args.tokenizer_revision, "--tokenizer-revision")
    elif args.tokenizer == args.model:
        args.tokenizer = None


def pin_revisions(args: Namespace, *, weights: bool) -> None:
    """Resolves both revisions to commits, so that every service reads the same files, even after a restart."""
    settle_revisions(args)
    args.revision = resolve_commit(args.model, weights=weights, revision=args.revision)
    if args.tokenizer:
        args.tokenizer_revision = resolve_commit(args.tokenizer, weights=False, revision=args.tokenizer_revision)
