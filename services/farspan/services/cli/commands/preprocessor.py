"""`farspan preprocessor`."""

import json
from argparse import ArgumentTypeError, Namespace

from farspan.services.cli.commands.common import MODEL, REVISION, TOKENIZER, TOKENIZER_REVISION, inner_service
from farspan.services.cli.flags import Flag, dialect, json_object
from farspan.services.cli.revisions import settle_revisions


def _host(text: str) -> str:
    from farspan.services.preprocessor.media.allowed_hosts import AllowedHosts

    try:
        AllowedHosts([text])
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


def _size_rule(text: str) -> str:
    if text not in ("vendor", "area"):
        raise ArgumentTypeError(f"{text!r} is not vendor or area")
    return text


# `farspan serve` has these too, and passes them on.
FLAGS = (
    Flag("--chat-template", "a Jinja file to use in place of the checkpoint's chat template"),
    Flag(
        "--default-chat-template-kwargs",
        "JSON of template variables, for requests that do not set them",
        json_object,
        is_json=True,
    ),
    Flag(
        "--generation-config",
        "the source of sampling defaults: auto is MODEL's generation_config.json, vllm is none, or a folder",
        default="auto",
    ),
    Flag(
        "--override-generation-config",
        "JSON of sampling defaults, such as temperature, to put over those",
        json_object,
        is_json=True,
    ),
    Flag("--tool-call-parser", "the dialect of reasoning and tool calls; unset finds it from the model", dialect),
    Flag(
        "--allowed-media-domains",
        "the hosts, each with an optional port, that media URLs may name",
        _host,
        (),
        is_list=True,
    ),
    Flag(
        "--media-size-rule",
        "how MiniMax M3's images and frames are sized: vendor, as by MiniMax's API, or area, as by transformers",
        _size_rule,
        "vendor",
    ),
)


def _run(args: Namespace) -> None:
    from farspan.parser_service.engine.dialects import get_dialect
    from farspan.services.preprocessor.service import PreprocessorServicer, run_preprocessor

    settle_revisions(args)
    parser = get_dialect(args.tool_call_parser) if args.tool_call_parser else None
    servicer = PreprocessorServicer(
        args.model,
        args.tokenizer,
        args.chat_template,
        parser,
        args.allowed_media_domains,
        args.revision,
        args.tokenizer_revision,
        args.media_size_rule,
        generation_config=args.generation_config,
        generation_overrides=json.loads(args.override_generation_config or "{}"),
        default_template_kwargs=json.loads(args.default_chat_template_kwargs or "{}"),
    )
    run_preprocessor(servicer, args.listen)


COMMAND = inner_service("preprocessor", (MODEL, REVISION, TOKENIZER, TOKENIZER_REVISION, *FLAGS), _run)
