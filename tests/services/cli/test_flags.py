import pytest

from farspan.services.cli.commands import COMMANDS, DEFAULT_MODEL
from farspan.services.cli.flags import parse_command_line, to_argv


def parse(*argv, **environ):
    return parse_command_line(COMMANDS, argv, environ)[1]


def test_a_flag_beats_its_variable_which_beats_the_default():
    environ = {"FARSPAN_PORT": "1", "FARSPAN_GRPC_PORT": "2", "FARSPAN_ENABLE_PREFIX_CACHING": "false"}
    args = parse("serve", "--port", "3", **environ, FARSPAN_HOST="")
    assert (args.port, args.grpc_port, args.enable_prefix_caching) == (3, 2, False)
    assert (args.host, args.model, args.max_model_len) == ("127.0.0.1", DEFAULT_MODEL, None)


@pytest.mark.parametrize(("text", "value"), [("7", 7), ("32k", 32_000), ("1M", 1 << 20), ("1.5G", 3 << 29)])
def test_sizes(text, value):
    assert parse("serve", "--kv-cache-memory-bytes", text).kv_cache_memory_bytes == value


@pytest.mark.parametrize(
    ("argv", "environ", "cause"),
    [
        (["--port", "99999"], {}, "--port"),
        (["--max-model-len", "1.5"], {}, "--max-model-len"),
        (["--tool-call-parser", "klingon"], {}, "klingon"),
        (["--prot", "1"], {}, "--prot"),
        ([], {"FARSPAN_ENFORCE_EAGER": "maybe"}, "FARSPAN_ENFORCE_EAGER"),
    ],
)
def test_a_bad_setting_is_one_line(capsys, argv, environ, cause):
    with pytest.raises(SystemExit, match="2"):
        parse("serve", *argv, **environ)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_settings_reach_a_child_unchanged_whatever_its_environment():
    worker = next(command for command in COMMANDS if command.name == "worker")
    args = parse("worker", "--no-enable-prefix-caching", "--max-num-seqs", "3", "--", "-odd name")
    assert parse("worker", *to_argv(worker.flags, vars(args)), FARSPAN_ENABLE_PREFIX_CACHING="1") == args
