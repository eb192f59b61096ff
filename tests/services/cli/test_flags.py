import pytest

from farspan.common.errors import StartupError
from farspan.services.cli.commands import COMMANDS, DEFAULT_MODEL
from farspan.services.cli.commands.common import inner_service
from farspan.services.cli.flags import parse_command_line, to_argv, to_environ, without_secrets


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
        (["--shutdown-timeout", "nan"], {}, "--shutdown-timeout"),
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


def test_a_list_comes_from_flags_or_from_commas():
    assert parse("gateway", "--worker-address", "a:1", "b:2", "--worker-address=c:3").worker_address == (
        "a:1",
        "b:2",
        "c:3",
    )
    assert parse("gateway", FARSPAN_WORKER_ADDRESS="a:1, b:2").worker_address == ("a:1", "b:2")


def test_secrets_reach_a_child_by_its_environment_alone():
    gateway = next(command for command in COMMANDS if command.name == "gateway")
    argv = ["gateway", "--api-key", "hidden1", "--port=1", "--redis-url=redis://:hidden2@r", "--worker-address", "a:1"]
    args = parse(*argv)
    child_argv = to_argv(gateway.flags, vars(args))
    assert "hidden" not in str(child_argv)
    assert parse("gateway", *child_argv, **to_environ(gateway.flags, vars(args))) == args
    assert without_secrets(gateway.flags, argv) == ["gateway", "--port=1", "--worker-address=a:1"]


def test_a_secret_may_come_from_a_file_but_not_be_blank(tmp_path, capsys):
    (path := tmp_path / "key").write_text("hidden\n")
    assert parse("serve", FARSPAN_API_KEY_FILE=str(path)).api_key == "hidden"
    for content, cause in [("\n", "is empty"), ("hidden words", "no spaces"), (None, "No such file")]:
        path.unlink() if content is None else path.write_text(content)
        with pytest.raises(SystemExit, match="2"):
            parse("serve", FARSPAN_API_KEY_FILE=str(path))
        assert cause in (line := capsys.readouterr().err) and "hidden" not in line
    with pytest.raises(SystemExit, match="2"):
        parse("serve", "--api-key=")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_variables_and_key_files_as_windows_saves_them(tmp_path, encoding):
    (path := tmp_path / "key").write_bytes("hidden\r\n".encode(encoding))
    args = parse("serve", FARSPAN_API_KEY_FILE=f"{path}\r", FARSPAN_PORT="1\r", FARSPAN_MODEL="\r")
    assert (args.api_key, args.port, args.model) == ("hidden", 1, DEFAULT_MODEL)


def test_a_key_file_that_is_not_text_is_refused_without_being_quoted(tmp_path, capsys):
    (path := tmp_path / "key").write_bytes(b"hidden\xe9")
    with pytest.raises(SystemExit, match="2"):
        parse("serve", FARSPAN_REDIS_URL_FILE=str(path))
    assert "not UTF-8 text" in (line := capsys.readouterr().err) and "hidden" not in line


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_help_lists_every_flag(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        parse(command.name, "--help")
    text = capsys.readouterr().out
    assert all(f"  {flag.name if '--' in flag.name else flag.name.upper()}" in text for flag in command.flags)


def test_an_inner_service_beyond_loopback_needs_the_secret():
    started = []
    command = inner_service("parser", (), started.append)
    with pytest.raises(StartupError, match="FARSPAN_SERVICE_SECRET"):
        command.run(parse_command_line([command], ["parser", "--listen=0.0.0.0:1"], {})[1])
    assert not started


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ("fd00::1:50052", "[fd00::1]:50052"),
        ("::1:80", "[::1]:80"),
        *((it, it) for it in ("[::1]:1", "10.0.0.1:1", "a:1", "unix:/s:1")),
    ],
)
def test_an_ipv6_host_needs_no_brackets(given, address):
    worker = parse("worker", f"--advertise-address={given}", f"--listen={given}")
    gateway = parse("gateway", *(f"--{name}-address={given}" for name in ("worker", "parser", "preprocessor")))
    assert {worker.advertise_address, worker.listen} == {address}
    assert {*gateway.worker_address, gateway.parser_address, gateway.preprocessor_address} == {address}
