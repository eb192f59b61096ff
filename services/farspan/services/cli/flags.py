"""Flags as data, so that one table gives the parser, the FARSPAN_* variables and the children's command lines."""

import argparse
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, NoReturn

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)")
_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True, slots=True)
class Flag:
    name: str  # "--max-model-len", or a bare word for an optional positional argument
    help: str
    convert: Callable[[str], Any] = str  # `switch` makes --name and --no-name
    default: Any = None

    @property
    def dest(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def variable(self) -> str:
        return f"FARSPAN_{self.dest.upper()}"


@dataclass(frozen=True, slots=True)
class Command:
    name: str
    help: str
    flags: Sequence[Flag]
    run: Callable[[argparse.Namespace], None]


def switch(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return _TRUTH[text.lower()]


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def dialect(text: str) -> str:
    from farspan.parser_service.dialects import get_dialect

    try:
        return get_dialect(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def size(text: str) -> int:
    """A count with an optional suffix: k, m, g and t are powers of 1000, and K, M, G and T of 1024."""
    match = _SIZE.fullmatch(text)
    if not match or ("." in match[1] and not match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 4096, 32K or 1.5G")
    unit: int = (1024 if match[2].isupper() else 1000) ** " kmgt".index(match[2].lower() or " ")
    return int(float(match[1]) * unit) if "." in match[1] else int(match[1]) * unit


def parse_command_line(
    commands: Sequence[Command], argv: Sequence[str] | None, environ: Mapping[str, str]
) -> tuple[Command, argparse.Namespace]:
    """A flag wins over its variable, and that over the default."""
    parser = _OneLineParser(prog="farspan", description="An inference server for long-context agent models.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for command in commands:
        subparser = subparsers.add_parser(command.name, help=command.help, description=command.help, allow_abbrev=False)
        for flag in command.flags:
            _add_flag(subparser, flag)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.exit(2, parser.format_help())
    command = next(command for command in commands if command.name == args.command)
    for flag in command.flags:
        if getattr(args, flag.dest) is None:
            text = environ.get(flag.variable)
            try:
                setattr(args, flag.dest, flag.convert(text) if text else flag.default)
            except (ValueError, argparse.ArgumentTypeError) as error:
                parser.error(f"{flag.variable}: {error}")
    return command, args


def to_argv(flags: Iterable[Flag], values: Mapping[str, Any]) -> list[str]:
    """The arguments that parse back to `values`."""
    options, positionals = [], []
    for flag in flags:
        value = values.get(flag.dest)
        if value is None:
            continue
        if not flag.name.startswith("--"):
            positionals += ["--", value] if value.startswith("-") else [value]
        elif flag.convert is switch:
            options.append(flag.name if value else f"--no-{flag.name[2:]}")
        else:
            options.append(f"{flag.name}={value}")
    return options + positionals


def _add_flag(parser: argparse.ArgumentParser, flag: Flag) -> None:
    default = "" if flag.default is None else f" (default: {flag.default})"
    text = f"{flag.help}{default} [{flag.variable}]"
    if not flag.name.startswith("--"):
        parser.add_argument(flag.name, nargs="?", metavar=flag.name.upper(), help=text)
    elif flag.convert is switch:
        parser.add_argument(flag.name, action=argparse.BooleanOptionalAction, help=text)
    else:
        parser.add_argument(flag.name, type=flag.convert, metavar=flag.dest.rpartition("_")[2].upper(), help=text)


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


class _VersionAction(argparse.Action):
    """Looks the version up only when asked, since that scans every installed package."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> NoReturn:
        print("farspan", metadata.version("farspan"))
        parser.exit()
