"""Checkpoint folders as people copy and edit them work, or are refused with the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.common.errors import StartupError
from farspan.model_worker.loading.sources import open_weights, shard_paths
from farspan.services.preprocessor.generation_config import read_defaults, read_eos_ids
from tests.support.byte_tokenizer import TEMPLATE, write_byte_tokenizer
from tests.support.media_files import builder_for, request_for, text_part

SHARD = "model-1-of-1.safetensors"
FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
FILES += ["model.safetensors.index.json", SHARD]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("model"), "unused", generation_config={"top_k": 7})
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 3}, indent=1))
    (folder / "chat_template.jinja").write_text("é\n" + TEMPLATE, encoding="utf-8")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": SHARD}}, indent=1))
    save_file({"w": torch.ones(100)}, folder / SHARD)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a copy é")


def everything_in(folder):
    prompt = builder_for(folder).prepare(request_for([text_part("q")])).token_ids
    weights = [open_weights(path).get_tensor("w").tolist() for path in shard_paths(folder)]
    return prompt, Vocabulary.load(folder), read_defaults(folder), read_eos_ids(folder), weights


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_that_windows_saved(original, folder, encoding):
    for path in (folder / name for name in FILES if name != SHARD):
        path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    assert everything_in(folder) == everything_in(original)


def test_a_link_to_a_folder_of_links(original, folder, tmp_path):
    for name in FILES:
        (folder / name).rename(tmp_path / f"blob-{name[::-1]}")
        (folder / name).symlink_to(f"../blob-{name[::-1]}")
    (tmp_path / "link").symlink_to(folder)
    assert everything_in(tmp_path / "link") == everything_in(original)


def dangle(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


DAMAGE = {
    "is a link to ../blobs/gone": dangle,
    "is a Git LFS pointer": lambda path: path.write_bytes(POINTER),
    "is empty|cut off": lambda path: path.write_bytes(b""),
    "cut off|has an error on line": lambda path: path.write_bytes(path.read_bytes()[:-9]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_file_that_did_not_arrive_whole_is_named_with_the_cause(folder, name, cause):
    DAMAGE[cause](folder / name)
    with pytest.raises(StartupError, match=cause) as caught:
        everything_in(folder)
    assert name in str(caught.value) or "the chat template" in str(caught.value)


def test_a_file_in_a_windows_code_page_is_refused(folder):
    (folder / "chat_template.jinja").write_bytes("café".encode("cp1252") + b" {{ messages }}")
    with pytest.raises(StartupError, match=r"chat_template.jinja, line 1: not UTF-8 text"):
        everything_in(folder)
