import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from farspan.checkpoint.files import resolve_checkpoint
from farspan.common.errors import StartupError
from tests.support.fake_hub import fake_hub

pytestmark = pytest.mark.slow

NAME, INDEX, TEMPLATE = "org/model", "model.safetensors.index.json", "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
SMALL = {"config.json": "{}", "tokenizer.json": "tokens", TEMPLATE: "template"}
SINGLE = SMALL | {"model.safetensors": "weights"}


def index_of(*shards):
    return {INDEX: json.dumps({"weight_map": {f"tensor{number}": shard for number, shard in enumerate(shards)}})}


SHARDED = SMALL | index_of("a.safetensors", "b.safetensors") | {"a.safetensors": "aa", "b.safetensors": "bb"}
NEWER = {file: text + " " for file, text in SHARDED.items()}


@pytest.fixture(params=["hub", "mirror"])
def hub(request, monkeypatch, tmp_path):
    with fake_hub(monkeypatch, tmp_path) as server:
        server.is_mirror = request.param == "mirror"
        yield server


def fetched(revision=None, weights=True):
    folder = resolve_checkpoint(NAME, weights=weights, revision=revision)
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "files",
    [SINGLE, SHARDED, {"config.json": "{}", "model.safetensors": "draft"}],
    ids=["single", "sharded", "no tokenizer"],
)
def test_only_the_files_needed_are_fetched_and_only_once(hub, files):
    hub.push(NAME, files | {"consolidated.safetensors": "copy", "modeling.py": "code"})
    assert fetched(weights=False) == {file: text for file, text in files.items() if file in SMALL}
    assert fetched() == files
    assert {name for _, name, _, _ in hub.requests} == {NAME}  # no listing
    hub.requests.clear()
    assert fetched() == files and not hub.requests


def test_the_template_for_tools_is_fetched_and_a_failure_is_not_taken_for_its_absence(hub):
    hub.push(NAME, files := SINGLE | {TOOL_TEMPLATE: "tools"})
    hub.faults["GET", TOOL_TEMPLATE] = 403
    for _ in range(2):
        with pytest.raises(StartupError, match=f"download of {TOOL_TEMPLATE}"):
            fetched()
    hub.faults.clear()
    assert fetched() == files


@pytest.mark.parametrize("extra", [{}, {TOOL_TEMPLATE: "tools"}])
def test_a_cache_from_before_the_template_for_tools_works_offline_and_is_completed_online(hub, monkeypatch, extra):
    hub.push(NAME, SINGLE | extra)
    for folder in list(resolve_checkpoint(NAME, weights=True).parents[1].rglob("additional_chat_templates")):
        shutil.rmtree(folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched() == SINGLE
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert fetched() == SINGLE | extra
    hub.requests.clear()
    assert fetched() == SINGLE | extra and not hub.requests


def test_a_tokenizer_needs_no_config(hub):
    hub.push(NAME, files := {"tokenizer.json": "tokens"})
    assert fetched(weights=False) == files
    hub.requests.clear()
    assert fetched(weights=False) == files and not hub.requests


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    old = hub.push(NAME, SHARDED, "v1", "refs/pr/1")
    hub.push(NAME, NEWER)
    assert fetched(old) == fetched("v1") == fetched("refs/pr/1") == SHARDED and fetched() == NEWER
    for unknown in ("v2", "0" * 40):
        with pytest.raises(StartupError, match=f"no revision '{unknown}'"):
            fetched(unknown)
    for nonsense in ("../main", "/main", "a\nb"):
        with pytest.raises(StartupError, match="not the name of a branch"):
            fetched(nonsense)


def test_a_branch_that_moves_after_the_first_request_changes_nothing(hub):
    hub.push(NAME, SHARDED)
    hub.after_lookup = lambda method, file: hub.push(NAME, NEWER)
    assert fetched(weights=False) == SMALL and fetched() == SHARDED
    huggingface_hub.hf_hub_download(NAME, "config.json")
    assert fetched() == NEWER


def test_a_commit_that_disappears_does_not_pass_for_one_with_fewer_files(hub):
    commit = hub.push(NAME, SHARDED)
    hub.after_lookup = lambda method, file: hub.repos[NAME].pop(commit, None)
    with pytest.raises(StartupError, match=r"download of \S+ from org/model failed"):
        fetched()
    hub.after_lookup = lambda method, file: None
    hub.push(NAME, NEWER)
    assert fetched() == NEWER
    hub.push(NAME, SHARDED, "restored")
    assert fetched(commit) == SHARDED


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        *((method, status, f"status {status}") for method in ("HEAD", "GET") for status in (403, 429, 500, 503)),
        ("HEAD", 401, "HF_TOKEN"),
        ("GET", 404, "status 404"),
        ("HEAD", "drop", "disconnected"),
        ("GET", "stall", "timed out"),
        ("GET", "cut", "complete message body"),
        ("GET", "short", "size"),
    ],
)
def test_a_failure_is_not_taken_for_an_absent_file(hub, monkeypatch, method, fault, cause):
    hub.push(NAME, SINGLE)
    hub.faults[method, TEMPLATE] = fault
    with monkeypatch.context() as patch:
        if fault == "stall":  # the rest are fetched first, so that only this file meets the short timeout
            for file in ("config.json", "tokenizer.json"):
                huggingface_hub.hf_hub_download(NAME, file)
            patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.02)
        with pytest.raises(StartupError, match=f"download of {TEMPLATE} from {NAME} failed: .*{cause}"):
            fetched(weights=False)
    hub.faults.clear()
    assert fetched() == SINGLE


@pytest.mark.parametrize("file", [TEMPLATE, INDEX, "b.safetensors"])
def test_an_interrupted_download_is_refused_offline_and_completed_later(hub, monkeypatch, file):
    hub.push(NAME, SHARDED)
    if file != TEMPLATE:
        fetched(weights=False)
    hub.faults["GET", file] = "cut"
    with pytest.raises(StartupError, match=f"download of {file}"):
        fetched()
    hub.faults.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=r"failed: .*HF_HUB_OFFLINE"):
        fetched()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert fetched() == SHARDED


def test_a_cache_filled_by_others_is_whole_only_if_its_listing_says_so(hub, monkeypatch):
    commit = hub.push(NAME, SINGLE)
    for file in SINGLE:
        huggingface_hub.hf_hub_download(NAME, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="may be partial") as refusal:
        fetched()
    folder = resolve_checkpoint(str(refusal.value).rpartition(": ")[2], weights=True)
    listing = {"format_version": 1, "files": {file: {"size": 1, "blob_id": "0"} for file in (*SINGLE, "README.md")}}
    (folder.parents[1] / "trees").mkdir()
    (folder.parents[1] / "trees" / f"{commit}.json").write_text(json.dumps(listing))
    assert fetched() == SINGLE
    (folder / TEMPLATE).unlink()
    with pytest.raises(StartupError, match=f"download of {TEMPLATE}"):
        fetched()


@pytest.mark.parametrize("shard", ["../a.safetensors", "/a.safetensors", "..\\a.safetensors", "..", "a.bin"])
def test_an_index_names_only_safetensors_files_beside_it(hub, shard):
    hub.push(NAME, SMALL | index_of(shard))
    with pytest.raises(StartupError, match="not a safetensors file beside it"):
        fetched()
    assert not any(file.endswith(("safetensors", "bin")) for *_, file in hub.requests)


@pytest.mark.parametrize("shard", ["a.safetensors", "model.safetensors"])
def test_a_shard_that_the_index_names_must_exist(hub, shard):
    hub.push(NAME, SMALL | index_of(shard))
    with pytest.raises(StartupError, match=f"download of {shard} .* failed: .*404"):
        fetched()


def test_a_gated_or_unknown_model_is_named(hub):
    with pytest.raises(StartupError, match="no such model"):
        fetched()
    hub.faults["HEAD", "config.json"] = 401, "GatedRepo"
    with pytest.raises(StartupError, match=r"gated.*HF_TOKEN"):
        fetched()
