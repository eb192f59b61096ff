"""Finds the local folder of a checkpoint, downloading from the Hugging Face hub what is missing."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from farspan.rpc.startup import StartupError, one_line

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_WEIGHT_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ("*.safetensors", _WEIGHT_INDEX)
_LFS_POINTER = b"version https://git-lfs."
_OTHER_COPIES = ("*/*", "consolidated*")  # the same weights for other runtimes


def resolve_checkpoint(model: str, *, weights: bool) -> Path:
    """The folder for `model`, a folder or a hub name: its config and tokenizer, and its weights if asked.

    A complete copy in the hub's cache is used without touching the network.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if is_present(folder):
        raise StartupError(f"{model} is a file; name the folder that holds config.json")
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"no such folder: {model}")
    return _from_hub(model, weights)


def is_present(path: Path) -> bool:
    """Whether a checkpoint has this file. A link that leads nowhere must not pass for a file that was left out."""
    if not os.path.exists(path) and path.is_symlink():
        raise StartupError(
            f"{path} is a link to {path.readlink()}, which does not exist; "
            "copy the folder with its links followed (cp -rL), or mount what they point at too"
        )
    return os.path.exists(path)


def check_not_pointer(start: bytes) -> None:
    """Raises `OSError` if a file that begins so only stands for another."""
    if start.startswith(_LFS_POINTER):
        raise OSError("it is a Git LFS pointer, and not the file itself; run `git lfs pull` in its folder")


def read_text(path: Path) -> str:
    """A file as editors save it: UTF-8 with or without a BOM, or UTF-16."""
    try:
        if not is_present(path):
            raise StartupError(f"cannot read {path}: there is no such file")
        check_not_pointer(data := path.read_bytes())
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"cannot read {path}: it is cut off or not UTF-8, at byte {error.start}") from None


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files, or an empty object if it has no such file."""
    if not is_present(path):
        return {}
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = f"it is cut off or not JSON: {one_line(error)}" if text.strip() else "it is empty"
        raise StartupError(f"cannot read {path}: {problem}") from None
    if not isinstance(value, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    return value


def _from_hub(name: str, weights: bool) -> Path:
    import huggingface_hub as hub  # slow and large, and a folder does not need it
    from huggingface_hub import errors

    def snapshot(local_only: bool) -> Path:
        wanted = [*_SMALL_FILES, *(_WEIGHT_FILES if weights else ())]
        others = list(_OTHER_COPIES)
        return Path(
            hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=others, local_files_only=local_only)
        )

    try:
        folder = snapshot(local_only=True)
        if _is_usable(folder, weights):
            return folder
    except errors.HFValidationError:
        raise StartupError(f"{name!r} is neither a folder nor a valid hub name") from None
    except OSError:
        pass  # not cached, or only in part
    logger.log(logging.INFO if weights else logging.DEBUG, "fetching %s from the Hugging Face hub", name)
    try:
        return snapshot(local_only=False)
    except errors.GatedRepoError:
        raise StartupError(f"{name} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(f"{name} is not a folder, and the hub has no such model (or it needs HF_TOKEN)") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        config = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and _is_usable(Path(config).parent, weights):
            return Path(config).parent
        raise StartupError(f"{name} is not a folder, and cannot be downloaded: {one_line(error)}") from None


def _is_usable(folder: Path, weights: bool) -> bool:
    needed = {"config.json", "tokenizer.json"}
    if weights and (folder / _WEIGHT_INDEX).exists():
        try:
            needed |= set(json.loads((folder / _WEIGHT_INDEX).read_bytes())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError):
            return True  # the loader says what is wrong with it
    elif weights:
        needed.add("model.safetensors")
    return all((folder / file).exists() for file in needed)
