"""Finds the local folder of a checkpoint, downloading from the Hugging Face hub what is missing."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from farspan.common.errors import StartupError, one_line
from farspan.common.text_files import read_text

_LFS_POINTER = "version https://git-lfs."
_LFS_ADVICE = "it is a Git LFS pointer, and not the file itself; run `git lfs pull` in its folder"
_GGUF_NAME = re.compile(r"[-_.]gguf(:\w+)?$", re.IGNORECASE)  # a file, or a repository with or without a variant


def resolve_checkpoint(model: str, *, weights: bool, revision: str | None = None) -> Path:
    """The folder for `model`, a folder or a hub name: its config and tokenizer, and its weights if asked.

    A whole copy in the hub's cache is used without touching the network.
    """
    check_revision(model, revision)
    if weights:
        check_not_gguf(model)
    if folder := _local_folder(model):
        return folder
    from farspan.checkpoint import hub  # slow and large, and a folder does not need it

    return hub.fetch(model, revision, weights)


def resolve_commit(model: str, *, weights: bool, revision: str | None = None) -> str | None:
    """The commit that `resolve_checkpoint` would use, or None for a folder. Nothing is downloaded."""
    check_revision(model, revision)
    if weights:
        check_not_gguf(model)
    if _local_folder(model):
        return None
    from farspan.checkpoint import hub

    return hub.find_commit(model, revision, weights)


def set_download_dir(folder: str) -> str:
    """Makes `folder` the hub's cache, for this process and those that it starts. Returns its absolute path."""
    path = os.path.abspath(os.path.expanduser(folder))
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--download-dir {folder} cannot be made a folder: {error.strerror}") from None
    os.environ["HF_HUB_CACHE"] = path
    if constants := sys.modules.get("huggingface_hub.constants"):  # it has already read the variable
        vars(constants)["HF_HUB_CACHE"] = path
    return path


def check_revision(model: str, revision: str | None, setting: str = "--revision") -> None:
    """Raises `StartupError`, naming the setting, if a folder is given a revision."""
    if revision and _local_folder(model):
        raise StartupError(f"{setting} is for a hub name, and {model} is a folder")


def check_not_gguf(model: str) -> None:
    """Raises `StartupError` for a GGUF file, a folder that has no other weights, or a repository that is named so."""
    folder = Path(model).expanduser()
    if os.path.isdir(folder):
        is_gguf = any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors"))
    else:
        is_gguf = _GGUF_NAME.search(model) is not None
    if is_gguf:
        raise StartupError(
            f"{model} is GGUF, which is not supported: name the model's safetensors release, "
            "with --quantization int4 or int8 for a like size"
        )


def is_present(path: Path) -> bool:
    """Whether a checkpoint has this file. A broken symbolic link raises `StartupError`."""
    if not os.path.exists(path) and path.is_symlink():
        raise StartupError(
            f"{path} is a link to {path.readlink()}, which does not exist; "
            "copy the folder with its links followed (cp -rL), or mount what they point at too"
        )
    return os.path.exists(path)


def check_not_pointer(start: bytes) -> None:
    """Raises `OSError` if `start` is the beginning of a Git LFS pointer file."""
    if start.startswith(_LFS_POINTER.encode()):
        raise OSError(_LFS_ADVICE)


def read_checkpoint_text(path: Path) -> str:
    """The text of one of a checkpoint's files. Raises `StartupError`, also for a broken link or a Git LFS pointer."""
    if not is_present(path):
        raise StartupError(f"cannot read {path}: there is no such file")
    text = read_text(path)
    if text.startswith(_LFS_POINTER):
        raise StartupError(f"cannot read {path}: {_LFS_ADVICE}")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files, or an empty object if it has no such file."""
    if not is_present(path):
        return {}
    text = read_checkpoint_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = f"it is cut off or not valid JSON: {one_line(error)}" if text.strip() else "it is empty"
        raise StartupError(f"cannot read {path}: {problem}") from None
    if not isinstance(value, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    return value


def _local_folder(model: str) -> Path | None:
    """The folder that `model` names, or None if it may be a hub name."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if is_present(folder):
        raise StartupError(f"{model} is a file; name the folder that holds config.json")
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"no such folder: {model}")
    return None
