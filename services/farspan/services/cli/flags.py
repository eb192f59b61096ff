"""Flags as data, so that one table gives the parser, the FARSPAN_* variables and the children's command lines."""

import argparse
import json
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from farspan.common.errors import StartupError
from farspan.common.text_files import read_text
from farspan.services.cli.arguments import FlagNames, ForeignFlag, respell, take_foreign

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)")
_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class Automatic(StrEnum):
    """An explicit `auto`. Unlike an absent flag, it overrides a variable, and is passed to child processes."""

    AUTO = "auto"


@dataclass(frozen=True, slots=True)
class Flag:
    name: str  # "--max-model-len", or a bare word for an optional positional argument
    help: str
    convert: Callable[[str], Any] = str  # `switch` makes --name and --no-name
    default: Any = None
    is_list: bool = False  # takes one or more values, as a tuple; its variable has them between commas
    is_secret: bool = False  # stays off command lines; FARSPAN_NAME_FILE may name a file that holds it
    heading: str = ""  # what --help lists it under
    aliases: tuple[str, ...] = ()  # "-tp"
    is_lines: bool = False  # takes one or more values, as the lines of one string, since a value may have commas
    is_json: bool = False  # an object, whose keys may also be given one by one: --name.key VALUE

    @property
    def is_switch(self) -> bool:
        return self.convert is switch

    @property
    def dest(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def variable(self) -> str:
        return f"FARSPAN_{self.dest.upper()}"

    def convert_text(self, text: str) -> Any:
        if not self.is_lines:
            return self.convert(text)
        lines = [line for line in re.split(r"\s*[\r\n]\s*", text) if line] or [""]
        return "\n".join(dict.fromkeys(map(self.convert, lines)))


@dataclass(frozen=True, slots=True)
class Command:
    name: str
    help: str
    flags: Sequence[Flag]
    run: Callable[[argparse.Namespace], None]
    foreign: Mapping[str, ForeignFlag] = field(default_factory=dict)  # those that are given go in `ignored_flags`


def section(heading: str, *flags: Flag) -> tuple[Flag, ...]:
    return tuple(replace(flag, heading=heading) for flag in flags)


def switch(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return _TRUTH[text.lower()]


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def token(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", text):  # it travels in a header
        raise argparse.ArgumentTypeError("it must be 1 to 1024 printable ASCII characters, with no spaces")
    return text


def dialect(text: str) -> str:
    from farspan.parser_service.engine.dialects import get_dialect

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


def size_or_auto(text: str) -> int | Automatic:
    return Automatic.AUTO if text in ("auto", "-1") else size(text)


def json_object(text: str) -> str:
    """`text`, once it is known to be a JSON object."""
    try:
        if isinstance(json.loads(text), dict):
            return text
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    raise argparse.ArgumentTypeError("it must be a JSON object")


def synonyms(**meanings: str) -> Callable[[str], str]:
    """A converter that replaces other names for a value by ours."""
    return lambda text: meanings.get(text, text)


def parse_command_line(
    commands: Sequence[Command], argv: Sequence[str] | None, environ: Mapping[str, str]
) -> tuple[Command, argparse.Namespace]:
    """The command and its settings. The order of precedence is flag, environment variable, `--config`, default."""
    parser = _OneLineParser(
        prog="farspan",
        description="An inference server for long-context agent models.",
        epilog="Start with `farspan serve`. `farspan COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for command in commands:
        _add_command(subparsers, command)
    words = list(sys.argv[1:] if argv is None else argv)
    if not (named := [command for command in commands if [command.name] == words[:1]]):
        parser.parse_args(words)
        parser.exit(2, parser.format_help())
    (command,) = named
    names = FlagNames(command.flags, command.foreign)
    try:
        own, ignored = take_foreign(names, respell(names, words[1:]))
        args, strays = parser.parse_known_args([command.name, *own])
        if strays:
            has_secret = without_secrets(command.flags, words, command.foreign) != words  # a stray word may be one too
            raise StartupError("too many arguments" + ("" if has_secret else f": {' '.join(strays)}"))
        from_file: dict[str, Any] = {}
        if "--config" in names.own and (path := args.config or _from_environ(names.own["--config"], environ, None)):
            from farspan.services.cli.config_file import read_config

            from_file, also_ignored = read_config(Path(path).expanduser(), names)
            ignored += also_ignored
    except StartupError as error:
        parser.error(str(error))
    if command.foreign:
        args.ignored_flags = tuple(dict.fromkeys(ignored))
    for flag in command.flags:
        if (given := getattr(args, flag.dest)) is not None:
            setattr(args, flag.dest, tuple(given) if flag.is_list else given)
            continue
        try:
            setattr(args, flag.dest, _from_environ(flag, environ, from_file.get(flag.dest, flag.default)))
        except (ValueError, argparse.ArgumentTypeError) as error:
            parser.error(f"{flag.variable}: {error}")
    return command, args


def to_argv(flags: Iterable[Flag], values: Mapping[str, Any]) -> list[str]:
    """The arguments that parse back to `values`, given the variables from `to_environ`."""
    options, positionals = [], []
    for flag in flags:
        value = values.get(flag.dest)
        if value is None or flag.is_secret:
            continue
        if not flag.name.startswith("--"):
            positionals += ["--", value] if value.startswith("-") else [value]
        elif flag.convert is switch:
            options.append(flag.name if value else f"--no-{flag.name[2:]}")
        else:
            options += [f"{flag.name}={item}" for item in (value if flag.is_list else [value])]
    return options + positionals


def to_environ(flags: Iterable[Flag], values: Mapping[str, Any]) -> dict[str, str]:
    """The environment variables that carry the secrets among `values`."""
    return {flag.variable: values[flag.dest] for flag in flags if flag.is_secret and values.get(flag.dest)}


def without_secrets(
    flags: Sequence[Flag], argv: Sequence[str], foreign: Mapping[str, ForeignFlag] | None = None
) -> list[str]:
    """A valid `argv`, which starts with the command, without its secret flags. With none, it is unchanged."""
    words = respell(FlagNames(flags, foreign or {}), argv[1:])
    secrets = tuple(f"{flag.name}=" for flag in flags if flag.is_secret)
    public = [word for word in words if not word.startswith(secrets)]
    return list(argv) if public == words else [argv[0], *public]


def _from_environ(flag: Flag, environ: Mapping[str, str], default: Any) -> Any:
    if text := environ.get(flag.variable, "").strip():  # an .env file with CRLF leaves a return
        if flag.is_list:
            return tuple(flag.convert(item.strip()) for item in text.split(",") if item.strip())
        return flag.convert_text(text)
    if not flag.is_secret or not (path := environ.get(f"{flag.variable}_FILE", "").strip()):
        return default
    if not (text := read_text(Path(path).expanduser()).strip()):
        raise ValueError(f"{path} is empty")
    return flag.convert_text(text)


def _add_command(subparsers: "argparse._SubParsersAction[_OneLineParser]", command: Command) -> None:
    positionals = "".join(f" [{flag.name.upper()}]" for flag in command.flags if not flag.name.startswith("--"))
    example = next(flag for flag in command.flags if flag.name.startswith("--"))
    epilog = f"Each flag has an environment variable: {example.name} is {example.variable}."
    if any(flag.convert is size for flag in command.flags):
        epilog += " N may have a suffix: k, m and g are powers of 1000, and K, M and G of 1024."
    parser = subparsers.add_parser(
        command.name,
        help=command.help,
        usage=f"%(prog)s{positionals} [options]",
        description=command.help,
        epilog=epilog,
        allow_abbrev=False,
    )
    groups: dict[str, argparse._ActionsContainer] = {"": parser}
    for flag in command.flags:
        if flag.heading not in groups:
            groups[flag.heading] = parser.add_argument_group(flag.heading)
        _add_flag(groups[flag.heading], flag)


def _add_flag(parser: argparse._ActionsContainer, flag: Flag) -> None:
    shown = ",".join(flag.default) if flag.is_list and flag.default else flag.default
    if flag.convert is switch:
        shown = "on" if shown else None
    text = flag.help if shown in (None, ()) else f"{flag.help} (default: {shown})"
    text += f" (also {', '.join(flag.aliases)})" if flag.aliases else ""
    by_type: dict[object, str] = {size: "N", size_or_auto: "N", seconds: "SECONDS"}
    metavar = by_type.get(flag.convert) or flag.dest.rpartition("_")[2].upper()
    if not flag.name.startswith("--"):
        parser.add_argument(flag.name, nargs="?", metavar=flag.name.upper(), help=text)
    elif flag.convert is switch:
        parser.add_argument(flag.name, action=argparse.BooleanOptionalAction, help=text)
    elif flag.is_list:
        parser.add_argument(flag.name, type=flag.convert, nargs="+", action="extend", metavar=metavar, help=text)
    elif flag.is_lines:  # `respell` has joined its values
        parser.add_argument(flag.name, type=flag.convert_text, metavar=f"{metavar}...", help=text)
    else:
        parser.add_argument(flag.name, type=flag.convert, metavar=metavar, help=text)


class _HelpFormatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=36)

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)  # flags and hub names stay whole


class _OneLineParser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=_HelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


class _VersionAction(argparse.Action):
    """`--version`. It looks the version up only when asked, since that scans every installed package."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> NoReturn:
        print("farspan", metadata.version("farspan"))
        parser.exit()
