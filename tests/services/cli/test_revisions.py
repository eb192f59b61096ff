import json
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download

from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.load_rank import _check_agreement
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line
from farspan.services.cli.revisions import pin_revisions
from farspan.services.client import Client
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.fake_hub import fake_hub
from tests.support.server import TINY_CONFIG, serve, wait_until

CONFIG = {"config.json": json.dumps(TINY_CONFIG)}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub(monkeypatch, tmp_path / "home") as server:
        server.is_mirror = True
        yield server


def run(*argv, **environ):
    command, args = parse_command_line(COMMANDS, argv, environ)
    command.run(args)


@pytest.mark.parametrize("command", ["serve", "worker", "preprocessor", "parser", "plan", "train-draft"])
def test_every_command_passes_its_revision_on(hub, tmp_path, command):
    hub.push("org/model", CONFIG)
    environ = {"FARSPAN_PORT": "0", "FARSPAN_GRPC_PORT": "0", "FARSPAN_LISTEN": "127.0.0.1:0"}
    environ |= {"FARSPAN_PROMPTS": str(tmp_path / "prompts"), "FARSPAN_OUTPUT": str(tmp_path / "draft")}
    with pytest.raises(StartupError, match="no revision 'v2'"):
        run(command, "org/model", **environ, FARSPAN_REVISION="v2")
    with pytest.raises(StartupError, match="--revision is for a hub name"):
        run(command, str(tmp_path), "--revision=v2", **environ)


def test_a_tokenizer_has_the_models_revision_only_from_the_same_repository(hub, tmp_path):
    tagged, main = hub.push("org/model", CONFIG, "v1"), hub.push("org/model", {"config.json": "{}"})
    other, other_tagged = hub.push("org/other", CONFIG), hub.push("org/other", {"tokenizer.json": "{}"}, "v1")

    def tokenizer(*flags):
        args = parse_command_line(COMMANDS, ["serve", "org/model", "--revision=v1", *flags], {})[1]
        pin_revisions(args, weights=False)
        assert args.revision == tagged
        return args.tokenizer, args.tokenizer_revision

    assert tokenizer() == tokenizer("--tokenizer=org/model") == (None, None)
    assert tokenizer("--tokenizer=org/other") == ("org/other", other)
    assert tokenizer("--tokenizer=org/other", "--tokenizer-revision=v1") == ("org/other", other_tagged)
    assert tokenizer("--tokenizer-revision=main") == ("org/model", main)
    assert tokenizer(f"--tokenizer={tmp_path}") == (str(tmp_path), None)
    with pytest.raises(StartupError, match="--tokenizer-revision is for a hub name"):
        tokenizer(f"--tokenizer={tmp_path}", "--tokenizer-revision=v1")


def test_a_draft_has_its_own_revision(hub, tmp_path):
    hub.push("org/model", CONFIG)
    hub.push("org/draft", CONFIG)
    for settings, cause in [
        ({"model": "org/draft"}, "draft org/draft: .*no revision 'v2'"),
        ({"model": str(tmp_path)}, '"revision" is for a hub name'),
        ({"method": "ngram"}, 'takes "revision" only'),
    ]:
        with pytest.raises(StartupError, match=cause):
            run("plan", "org/model", "--speculative-config", json.dumps(settings | {"revision": "v2"}))


def test_ranks_may_name_a_model_differently_but_not_have_two_commits_of_it():
    def check(model, revision):
        def exchange(own):
            return [own, own if isinstance(own, dict) else [model, revision]]

        checkpoint = SimpleNamespace(config={}, speculation=None)
        leader = SimpleNamespace(config=WorkerConfig("org/model", revision="a"), checkpoint=checkpoint)
        _check_agreement(leader, SimpleNamespace(exchange=exchange))

    check("org/model", "a")
    check("/models/copy", None)
    with pytest.raises(StartupError, match="ranks 0 and 1 have commits a and b"):
        check("org/model", "b")


@pytest.mark.slow
def test_services_ranks_and_restarts_stay_on_one_commit(hub, tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    write_byte_tokenizer(folder)
    commit = hub.push("org/model", {path.name: path.read_bytes() for path in folder.iterdir()} | CONFIG)
    hub.after_lookup = lambda method, file: hub.push("org/model", {"config.json": "broken"})
    with serve("org/model", "--load-format=dummy", "--tensor-parallel-size=2", "--max-model-len=256") as server:
        hf_hub_download("org/model", "config.json")  # the cache's branch moves too
        hub.requests.clear()
        old = server.services()["preprocessor"]
        old.kill()
        wait_until(lambda: server.services().get("preprocessor", old) != old)
        with Client(server.grpc_address) as client:
            assert client.generate("a", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        services = server.services()
        assert all(f"--revision={commit}" in services[name].cmdline() for name in ("worker", "preprocessor", "parser"))
        assert any(commit in " ".join(rank.cmdline()) for rank in services["worker"].children())
        assert not hub.requests
